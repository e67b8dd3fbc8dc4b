"""The dot beside its peers, `auto` beside the other back ends, and `quantize` beside a copy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import mxfp
from examples.benchmarks import peers
from examples.benchmarks.harness import Contender, Race, Work, close_to, label, nbytes, random
from examples.benchmarks.peers import CONTRACT_LAST
from examples.benchmarks.stopwatch import Entrant, Job

LARGE = [(8192, 8192, 8192), (8192, 14336, 4096)]
OTHER = [(4096, 4096, 4096), (128, 128, 128), (64, 64, 32768), (5743, 2880, 2881)]
ROUTE_TOLERANCE = 4e-3  # Rounding the result to bf16 takes up to half of this.
OTHER_ROUNDING_TOLERANCE = 0.08  # Between two 8-bit roundings of the same operands.


def dot(**options: Any) -> Callable[..., jax.Array]:
    return functools.partial(mxfp.quantized_dot, dimension_numbers=CONTRACT_LAST, **options)


def reference(a: Any, b: Any, recipe: str | None) -> jax.Array:
    exact = dot(recipe=recipe, backend="reference", preferred_element_type=jnp.float32)
    return jax.jit(exact, compiler_options={"xla_gpu_enable_triton_gemm": False})(a, b)


def plain_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.dot_general(a, b, CONTRACT_LAST)


def _bf16(a: jax.Array, b: jax.Array) -> Contender:
    return Contender("bf16", plain_dot, (a, b), close_to(reference(a, b, None), ROUTE_TOLERANCE))


def _work(a: Any, b: Any) -> Work:
    (m, k), n = a.shape, b.shape[0]
    return Work(nbytes(a, b) + 2 * m * n, fp8_flops=2 * m * n * k)


def _contenders(a: jax.Array, b: jax.Array, recipe: str) -> Iterator[Contender]:
    check = close_to(reference(a, b, recipe), ROUTE_TOLERANCE)
    left, right = mxfp.RECIPES[recipe].forward
    stored = mxfp.quantize(a, left.format), mxfp.quantize(b, right.format)
    turned = functools.partial(mxfp.quantized_dot, recipe=recipe)
    for name, (x, w) in {f"stored `{recipe}`": stored, f"`{recipe}` from bf16": (a, b)}.items():
        yield Contender(name, dot(recipe=recipe), (x, w), check, _work(x, w))
        yield Contender(name, turned, (x, w.T), check, _work(x, w))
    if recipe == "mxfp8":
        yield Contender("`scaled_matmul`, stored `mxfp8`", peers.scaled_matmul, stored, check)
    if recipe.startswith("fp8"):
        yield from peers.torch_scaled_mm(f"torch, stored `{recipe}`", *stored, check)
    if recipe in ("mxfp8", "fp8"):
        roughly = close_to(reference(a, b, None), OTHER_ROUNDING_TOLERANCE)
        by_qwix = functools.partial(peers.qwix_dot, format=recipe)
        yield Contender(f"qwix, `{recipe}` from bf16", by_qwix, (a, b), roughly)


def against_peers(m: int, n: int, k: int) -> Race:
    """M x N x K, from stored and bf16 operands, beside scaled_matmul, qwix and torch."""
    a, b = random(0, m, k), random(1, n, k)
    ours = (c for r in ("mxfp8", "mxfp4", "fp8", "fp8_block") for c in _contenders(a, b, r))
    return Race(f"{label((m, n, k))}, rhs [N, K] / [K, N]", [_bf16(a, b), *ours])


def routes(m: int, n: int, k: int) -> Race:
    """M x N x K from bf16: `auto`, and then each other back end that can run."""
    a, b = random(0, m, k), random(1, n, k)
    contenders = [_bf16(a, b)]
    for recipe in ("mxfp8", "fp8", "fp8_block"):
        check = close_to(reference(a, b, recipe), ROUTE_TOLERANCE)
        plan = mxfp.explain(a, b, CONTRACT_LAST, recipe)
        others = [name for name in plan.able if name != plan.backend]
        note = " / ".join([f"auto: {plan.backend}", *others])
        contenders += [
            Contender(
                f"`{recipe}`",
                dot(recipe=recipe, backend=name),
                (a, b),
                check,
                _work(a, b),
                note=note,
            )
            for name in ("auto", *others)
        ]
    return Race(label((m, n, k)), contenders)


def with_gradients(dot: Callable[..., jax.Array]) -> Entrant:
    def step(x: jax.Array, w: jax.Array, cotangent: jax.Array) -> Any:
        y, pullback = jax.vjp(dot, x, w)
        return y, pullback(cotangent)

    return Entrant(step)


def older_gpus(size: int = 4096) -> Job:
    """Each recipe with its gradients, on an A100's route, and on an L40S's where that differs."""
    x, entrants = (
        jax.ShapeDtypeStruct((size, size), jnp.bfloat16),
        {"bf16": with_gradients(jnp.dot)},
    )
    for recipe in mxfp.RECIPES:
        devices = {mxfp.explain(x, x, recipe=recipe, device=d).backend: d for d in ("L40S", "A100")}
        for backend, device in devices.items():
            ours = functools.partial(mxfp.quantized_dot, recipe=recipe, device=device)
            entrants[f"**`{recipe}`** by `{backend}`"] = with_gradients(ours)
    return Job(lambda: tuple(random(i, size, size) for i in range(3)), entrants, tolerance=0.3)


def quantize(batch: int, rows: int, columns: int) -> Race:
    """`quantize` of batch x rows x columns along either of the last two, beside a copy."""
    x = random(0, batch, rows, columns)

    def contender(format: str, axis: int) -> Contender:
        fn = functools.partial(mxfp.quantize, format=format, axis=axis)
        expected = fn(x, backend="reference")

        def check(q: mxfp.QTensor) -> None:
            close_to(expected.dequantize(jnp.float32), 0)(q.dequantize(jnp.float32))

        return Contender(f"`{format}`", fn, (x,), check, Work(nbytes(x, expected)))

    ours = (contender(format, axis) for format in mxfp.FORMATS for axis in (-1, -2))
    copy = Contender("copy", jnp.negative, (x,), close_to(-x, 0))
    return Race(f"bf16 {list(x.shape)}, axis -1 / -2", [copy, *ours])
