"""Jobs of a mixture of experts: SwiGLU over uneven groups, beside a batched dot on even ones."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import mxfp
from examples.benchmarks import models, torch_peers
from examples.benchmarks.harness import random
from examples.benchmarks.stopwatch import Entrant, Job

BY_ROWS = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), (0,), (0,))


class Sizes(NamedTuple):
    experts: int
    width: int
    hidden: int
    rows: int


FEW_LARGE = Sizes(8, 7168, 2048, 32768)
MANY_SMALL = Sizes(128, 2048, 768, 65536)
GPT_OSS = Sizes(32, 2880, 2880, 256)


def uneven_groups(sizes: Sizes) -> np.ndarray:
    """Shares that vary by half their mean. Every expert has a row, if there are enough."""
    rng, experts = np.random.default_rng(0), sizes.experts
    least = rng.permutation(np.arange(experts) < sizes.rows)
    shares = rng.dirichlet(np.full(experts, 4))
    return (least + rng.multinomial(sizes.rows - least.sum(), shares)).astype(np.int32)


def inputs(sizes: Sizes) -> tuple[models.Params, jax.Array, jax.Array]:
    up, down = (sizes.width, sizes.hidden), (sizes.hidden, sizes.width)
    params = {
        name: random(seed, sizes.experts, *shape) * shape[0] ** -0.5
        for seed, (name, shape) in enumerate({"gate": up, "up": up, "down": down}.items())
    }
    return params, random(3, sizes.rows, sizes.width), jnp.asarray(uneven_groups(sizes))


def routed(params: models.Params, x: jax.Array, groups: jax.Array) -> jax.Array:
    return models.swiglu(params, x, lambda x, w: lax.ragged_dot(x, w, groups))


def batched(params: models.Params, x: jax.Array, groups: jax.Array) -> jax.Array:
    """As many rows for each expert, whatever the `groups`."""
    experts = len(params["up"])
    return models.swiglu(params, x.reshape(experts, -1, x.shape[1]), jnp.matmul).reshape(x.shape)


def _with_gradients(model: Callable[..., jax.Array]) -> Callable[..., Any]:
    def step(params: models.Params, x: jax.Array, groups: jax.Array) -> Any:
        y, pullback = jax.vjp(lambda params, x: model(params, x, groups), params, x)
        return y, pullback(y)

    return step


def _unquantized(params: models.Params, x: jax.Array, groups: jax.Array) -> jax.Array:
    dot = functools.partial(mxfp.quantized_ragged_dot, group_sizes=groups, recipe=None)
    return models.swiglu(params, x, dot)


def training(sizes: Sizes) -> Job:
    entrants = {"bf16, even groups": Entrant(_with_gradients(batched), is_comparable=False)}
    for recipe in ("mxfp8", "fp8", "fp8_block"):
        entrants[f"**`{recipe}`**"] = Entrant(_with_gradients(mxfp.quantize_fn(routed, recipe)))
    others = {"bf16, `torch._grouped_mm`": torch_peers.grouped_swiglu}
    return Job(
        functools.partial(inputs, sizes), entrants, 0.12, _with_gradients(_unquantized), others
    )


def one_gemm(sizes: Sizes) -> Job:
    """Both operands are stored in fp8, with a scale for each row and K contiguous."""

    def stored() -> tuple[Any, ...]:
        params, x, groups = inputs(sizes)
        return mxfp.quantize(x, "fp8"), mxfp.quantize(params["up"].mT, "fp8"), groups

    def dequantized(x: mxfp.QTensor, w: mxfp.QTensor, groups: jax.Array) -> tuple[Any, ...]:
        return x.dequantize(), w.dequantize(), groups

    def even(x: jax.Array, w: jax.Array, groups: jax.Array) -> jax.Array:
        return x.reshape(len(w), -1, x.shape[1]) @ w.mT

    ours = functools.partial(mxfp.quantized_ragged_dot, recipe=None, dimension_numbers=BY_ROWS)
    entrants = {
        "bf16, even groups": Entrant(even, dequantized, is_comparable=False),
        "**`fp8`**": Entrant(ours),
    }
    others = {"`torch._scaled_grouped_mm`": torch_peers.scaled_grouped_mm}
    return Job(stored, entrants, 0.01, lambda *xs: ours(*dequantized(*xs)), others)


def decoding(sizes: Sizes, formats: tuple[str, ...]) -> Job:
    """The batched dot reads only as many experts as there are rows."""

    def packer(format: str) -> Callable[..., tuple[Any, ...]]:
        def pack(params: models.Params, *others: jax.Array) -> tuple[Any, ...]:
            return jax.tree.map(lambda w: mxfp.quantize(w, format, axis=1), params), *others

        return pack

    def used(params: models.Params, x: jax.Array, groups: jax.Array) -> tuple[Any, ...]:
        return jax.tree.map(lambda w: w[: len(x)], params), x, groups

    entrants = {"bf16, even groups": Entrant(batched, used, is_comparable=False)}
    for format in formats:
        entrants[f"**`{format}`**"] = Entrant(mxfp.quantize_fn(routed, None), packer(format))
    return Job(functools.partial(inputs, sizes), entrants, 0.25, _unquantized)
