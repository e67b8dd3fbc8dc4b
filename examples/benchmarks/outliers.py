"""Jobs of one `mxfp8` dot whose operands have blocks that a fold must keep."""

import functools

import jax
import jax.numpy as jnp

import mxfp
from examples.benchmarks.harness import Shape, random
from examples.benchmarks.peers import CONTRACT_LAST
from examples.benchmarks.stopwatch import Entrant, Job

TILE, BLOCK = 128, 32
# The shares of lhs's and of rhs's tiles. "some" has those of SmolLM2's gradients and inputs.
SHARES = {"none": (0, 0), "some": (0.025, 0.004), "lhs": (1, 0), "rhs": (0, 1), "both": (1, 1)}


def faint_patches(seed: int, shape: tuple[int, int], share: float) -> jax.Array:
    """Ones, but for a tiny block in each direction in that share of the tiles."""
    rows, columns = jnp.indices(shape)
    chosen = jax.random.bernoulli(jax.random.key(seed), float(share), [n // TILE for n in shape])
    is_patch = (rows % TILE < BLOCK) & (columns % TILE < BLOCK)
    is_faint = is_patch & chosen[rows // TILE, columns // TILE]
    return jnp.where(is_faint, 2.0**-20, 1).astype(jnp.bfloat16)


def job(shares: tuple[float, float], shape: Shape = (8192, 14336, 4096)) -> Job:
    def operand(side: int) -> jax.Array:
        sizes = shape[side], shape[2]
        return random(side, *sizes) * faint_patches(side, sizes, shares[side])

    dots = {"bf16": jax.lax.dot_general, "**`mxfp8`**": mxfp.quantized_dot}
    entrants = {
        who: Entrant(functools.partial(dot, dimension_numbers=CONTRACT_LAST))
        for who, dot in dots.items()
    }
    return Job(lambda: (operand(0), operand(1)), entrants, tolerance=0.05)


JOBS = {f"outliers-{name}": functools.partial(job, shares) for name, shares in SHARES.items()}
