"""The dot beside its peers, `auto` beside the other routes, and `quantize` beside a copy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import mxfp
from examples.benchmarks import peers
from examples.benchmarks.harness import Contender, close_to, microseconds, print_table, race
from examples.benchmarks.peers import CONTRACT_LAST

Shape = tuple[int, int, int]  # M, N, K

LARGE = [(8192, 8192, 8192), (8192, 14336, 4096)]
OTHER = [
    (4096, 4096, 4096),
    (128, 128, 128),
    (16, 8192, 8192),
    (64, 64, 32768),
    (5743, 2880, 2881),
]
BACKENDS = ("auto", "hopper", "scaled_matmul", "tiled", "reference")
ROUTE_TOLERANCE = 4e-3  # Rounding the result to bf16 takes up to half of this.
OTHER_ROUNDING_TOLERANCE = 0.08  # Between two 8-bit roundings of the same operands.


def _operands(m: int, n: int, k: int) -> tuple[jax.Array, jax.Array]:
    a, b = (
        jax.random.normal(jax.random.key(i), (r, k), jnp.bfloat16) for i, r in enumerate((m, n))
    )
    return a, b


def _dot(**options: Any) -> Callable[..., jax.Array]:
    return functools.partial(mxfp.quantized_dot, dimension_numbers=CONTRACT_LAST, **options)


def _reference(a: Any, b: Any, recipe: str | None) -> jax.Array:
    dot = _dot(recipe=recipe, backend="reference", preferred_element_type=jnp.float32)
    return jax.jit(dot, compiler_options={"xla_gpu_enable_triton_gemm": False})(a, b)


def _stored(a: jax.Array, b: jax.Array, recipe: str) -> tuple[mxfp.QTensor, mxfp.QTensor]:
    lhs, rhs = mxfp.RECIPES[recipe].forward
    return mxfp.quantize(a, lhs.format), mxfp.quantize(b, rhs.format)


def _bf16(a: jax.Array, b: jax.Array) -> Contender:
    plain = functools.partial(lax.dot_general, dimension_numbers=CONTRACT_LAST)
    return Contender("bf16 `dot_general`", plain, (a, b), close_to(_reference(a, b, None), 4e-3))


def _contenders(shape: Shape) -> Iterator[Contender]:
    a, b = _operands(*shape)
    yield _bf16(a, b)
    roughly = close_to(_reference(a, b, None), OTHER_ROUNDING_TOLERANCE)
    for recipe in ("mxfp8", "mxfp4", "fp8", "fp8_block"):
        check, (qa, qb) = close_to(_reference(a, b, recipe), ROUTE_TOLERANCE), _stored(a, b, recipe)
        dot = functools.partial(mxfp.quantized_dot, recipe=recipe)
        yield Contender(f"**stored `{recipe}`**", _dot(), (qa, qb), check)
        yield Contender(f"**stored `{recipe}`, rhs [K, N]**", dot, (qa, qb.T), check)
        if recipe == "mxfp8":
            yield Contender(
                "`jax.nn.scaled_matmul`, stored `mxfp8`", peers.scaled_matmul, (qa, qb), check
            )
        if recipe.startswith("fp8"):
            yield from peers.torch_scaled_mm(
                f"`torch._scaled_mm`, stored `{recipe}`", qa, qb, check
            )
        yield Contender(f"**`{recipe}` from bf16**", _dot(recipe=recipe), (a, b), check)
        yield Contender(f"**`{recipe}` from bf16, rhs [K, N]**", dot, (a, b.T), check)
        if recipe in ("mxfp8", "fp8"):
            quantize = functools.partial(peers.qwix_quantize, format=recipe)
            yield Contender(
                f"qwix, `{recipe}` from bf16",
                lambda a, b, quantize=quantize: peers.qwix_dot(quantize(a), quantize(b)),
                (a, b),
                roughly,
            )


def _label(shape: Shape) -> str:
    return "x".join(map(str, shape))


def against_peers(shapes: list[Shape] | None) -> None:
    """Stored and bf16 operands, beside bf16, scaled_matmul, qwix and torch."""
    header, rows = (
        [
            "",
        ],
        {},
    )
    for shape in shapes or LARGE:
        timings = race(list(_contenders(shape)))
        bf16 = next(iter(timings.values()))
        header += [f"{_label(shape)}: µs", "x bf16", "by wall clock"]
        for name, timing in timings.items():
            rows.setdefault(name, [name]).extend(
                [
                    microseconds(timing.seconds),
                    f"{bf16.seconds / timing.seconds:.2f}",
                    f"{bf16.wall_seconds / timing.wall_seconds:.2f}",
                ]
            )
    print_table("Against the peers", header, rows.values())


def _route_rows(shape: Shape) -> Iterator[list[str]]:
    a, b = _operands(*shape)
    contenders, plans = [_bf16(a, b)], {}
    for recipe in ("mxfp8", "fp8", "fp8_block"):
        check = close_to(_reference(a, b, recipe), ROUTE_TOLERANCE)
        plans[recipe] = mxfp.explain(a, b, CONTRACT_LAST, recipe)
        for backend in ("auto", *plans[recipe].able):
            dot = _dot(recipe=recipe, backend=backend)
            contenders.append(Contender(f"{recipe} {backend}", dot, (a, b), check))
    times = {name: microseconds(t.seconds) for name, t in race(contenders).items()}
    for recipe, plan in plans.items():
        cells = [times.get(f"{recipe} {backend}", "") for backend in BACKENDS]
        yield [_label(shape), f"`{recipe}`", plan.backend, *cells, times[contenders[0].name]]


def routes(shapes: list[Shape] | None) -> None:
    """`auto` beside each back end, on small, skinny and unaligned shapes."""
    rows = (row for shape in shapes or OTHER for row in _route_rows(shape))
    header = ["MxNxK", "recipe", "`auto` takes", *BACKENDS, "bf16"]
    print_table("Routes from bf16 operands, µs", header, rows)


def quantize(shapes: list[Shape] | None) -> None:
    """`quantize` along either axis, as a share of a copy's bandwidth."""
    m, _, k = (shapes or LARGE)[0]
    x, _ = _operands(m, 1, k)
    contenders, traffic = (
        [Contender("copy", jnp.negative, (x,), close_to(-x, 0))],
        {"copy": 2 * x.nbytes},
    )
    for format in mxfp.FORMATS:
        for axis in (-1, 0):
            fn = functools.partial(mxfp.quantize, format=format, axis=axis)
            expected = fn(x, backend="reference")
            traffic[f"{format} {axis}"] = x.nbytes + expected.nbytes

            def check(q: mxfp.QTensor, expected: mxfp.QTensor = expected) -> None:
                close_to(expected.dequantize(jnp.float32), 0)(q.dequantize(jnp.float32))

            contenders.append(Contender(f"{format} {axis}", fn, (x,), check))
    timings = race(contenders)
    bandwidth = {name: traffic[name] / timing.seconds for name, timing in timings.items()}

    def cells(name: str) -> list[str]:
        return [microseconds(timings[name].seconds), f"{bandwidth[name] / bandwidth['copy']:.0%}"]

    print_table(
        f"`quantize` of bf16 [{m}, {k}], where a copy moves {bandwidth['copy'] / 1e9:.0f} GB/s",
        ["format", "last axis: µs", "of copy bandwidth", "first axis: µs", "of copy bandwidth"],
        ([f"`{name}`", *cells(f"{name} -1"), *cells(f"{name} 0")] for name in mxfp.FORMATS),
    )
