"""RoPE beside a copy, and beside YaRN by complex numbers."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from examples.benchmarks.harness import Contender, Race, Work, close_to, random
from mxfp.rope import Rope, YarnRotaryEmbedding


def by_complex_numbers(x: jax.Array, positions: jax.Array, rope: Rope) -> jax.Array:
    """The usual way: float32 angles, and a complex product."""
    u, v = jnp.split(x, 2, axis=-1) if rope.layout == "half" else (x[..., ::2], x[..., 1::2])
    turns = jnp.exp(1j * positions[..., None, None] * rope.frequencies.astype(np.float32))
    z = jax.lax.complex(u.astype(jnp.float32), v.astype(jnp.float32)) * turns
    pairs = jnp.stack([z.real, z.imag], axis=-1 if rope.layout == "interleaved" else -2)
    return pairs.reshape(x.shape).astype(x.dtype)


def layouts(length: int, heads: int, dim: int) -> Race:
    """Each layout on two sequences, cos and sin included: length x heads x head_dim."""
    x, yarn = random(0, 2, length, heads, dim), YarnRotaryEmbedding(dim, pairwise=True)
    args, work = (x, jnp.tile(jnp.arange(length), (2, 1))), Work(2 * x.nbytes)

    def contender(
        name: str, fn: Callable[..., jax.Array], rope: Rope, work: Work | None
    ) -> Contender:
        return Contender(
            name, fn, args, close_to(jax.jit(by_complex_numbers)(*args, rope), 0.01), work
        )

    ropes = (Rope(dim, layout=name) for name in ("half", "interleaved", "interleaved_to_half"))
    usual = functools.partial(by_complex_numbers, rope=yarn.rope)
    contenders = [
        Contender("copy", jnp.negative, (x,), close_to(-x, 0)),
        *(contender(f"`{rope.layout}`", rope, rope, work) for rope in ropes),
        contender("YaRN, `pairwise=True`", yarn, yarn.rope, work),
        contender("YaRN by complex numbers", usual, yarn.rope, None),
    ]
    return Race(f"bf16 {list(x.shape)}", contenders)
