"""Kernels written thread by thread, for operands that are decoded in registers.

Every array here is [..., 128]: its last axis is the warpgroup's threads, and the others are
registers. Each operation also has a meaning in plain JAX, so the interpreter checks which
thread holds what.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from mxfp import _compat
from mxfp._mosaic.intrinsics import SCHEDULING_FENCE, from_scalars, ptx, scalars_of
from mxfp._mosaic.wgmma import FIRST_FREE_BARRIER, SWIZZLE

THREADS = 128
LAYOUT = plgpu.Layout.TILED(plgpu.Tiling(((THREADS,), (32,), (1,))), (-3,), (-2,), -1)


def index() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=LAYOUT)


def place() -> tuple[jax.Array, jax.Array, jax.Array]:
    """The thread's warp, and g and t for its lane 4g + t."""
    return index() >> 5, (index() >> 2) & 7, index() & 3


def full(shape: Sequence[int], value: Any, dtype: Any = jnp.float32) -> jax.Array:
    return plgpu.layout_cast(jnp.full((*shape, THREADS), value, dtype), LAYOUT)


def inline(
    fn: Callable[..., Any],
    arguments: Sequence[Any],
    shape: Sequence[int] = (),
    dtype: Any = None,
    swizzled: bool = False,
    source: Any = None,
) -> Any:
    """`fn` on one thread's view: object arrays of MLIR values, and a memref for a Ref.

    A `source` is a plain Ref that `fn` only reads, and takes first.
    """
    is_array = [isinstance(x, jax.Array) and not isinstance(x, jax.Ref) for x in arguments]
    result = dtype and plgpu.ShapeDtypeStruct((*shape, THREADS), dtype, LAYOUT)

    ref_type = _compat.inline_ref_type((SWIZZLE,) * swizzled, write=dtype is None)
    types = [LAYOUT if flag else ref_type for flag in is_array]
    if source is not None:
        arguments, types = [source, *arguments], [_compat.inline_ref_type((), write=False), *types]

    def view(x: Any) -> Any:
        if isinstance(x, mgpu.FragmentedArray):
            return np.fromiter(scalars_of(x), object).reshape(x.shape[:-1])
        return x

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def emit(_: Any, *values: Any) -> Any:
        scalars = fn(*map(view, values))
        signed = None if not dtype or jnp.issubdtype(dtype, jnp.floating) else dtype == jnp.int32
        return result and from_scalars(list(scalars), result.shape, LAYOUT.to_mgpu(), signed)

    return emit(*arguments)


def instruction(
    template: str, meaning: Callable[..., jax.Array], *xs: jax.Array, dtype: Any = jnp.uint32
) -> jax.Array:
    """An elementwise PTX instruction, `$0` from `$1` and on."""
    if _compat.interpreting_kernels():
        return meaning(*xs)

    def each(*values: np.ndarray) -> list[Any]:
        rows = zip(*(v.flat for v in values), strict=True)
        return [ptx(template, row, dtype=dtype)[0] for row in rows]

    return inline(each, xs, xs[0].shape[:-1], dtype)


def seldom(
    where: jax.Array, template: str, meaning: Callable[..., jax.Array], x: jax.Array, y: jax.Array
) -> jax.Array:
    """`instruction` in the warps whose `where` is not 0. The others keep `x`, and branch past."""
    if _compat.interpreting_kernels():
        return jnp.where(spread(where, x) != 0, meaning(x, y), x)
    count = x.size // THREADS
    moves = " ".join(f"mov.b32 ${i}, ${count + i};" for i in range(count))
    pattern = template.replace("$0", "$x").replace("$1", "$x").replace("$2", "$y")
    work = " ".join(
        pattern.replace("$x", f"${i}").replace("$y", f"${2 * count + i}") for i in range(count)
    )
    branch = f".reg .pred p; setp.eq.u32 p, ${3 * count}, 0; @p bra.uni done;"

    def each(*values: np.ndarray) -> list[Any]:
        return ptx(f"{{{moves} {branch} {work} done:}}", [v for x in values for v in x.flat], count)

    return inline(each, [x, y, where], x.shape[:-1], x.dtype)


def _take_rows(x: jax.Array, rows: list[int]) -> jax.Array:
    """For the interpreter: `x[rows]` by slices of even steps, as a kernel holds no constants."""
    parts = []
    while rows:
        first, step = rows[0], rows[min(1, len(rows) - 1)] - rows[0]
        count = next((i for i, row in enumerate(rows) if row != first + i * step), len(rows))
        count = count if step >= 0 else 1
        part = lax.slice_in_dim(x, first, first + (count - 1) * step + 1, max(step, 1))
        parts.append(jnp.broadcast_to(part, (count, THREADS)))
        rows = rows[count:]
    return jnp.concatenate(parts)


def regroup(fn: Callable[..., np.ndarray], *xs: jax.Array) -> jax.Array:
    """Renames registers, for free. `fn` indexes, reshapes or stacks NumPy stand-ins for `xs`."""
    ends = np.cumsum([x.size // THREADS for x in xs])
    parts = zip(np.split(np.arange(ends[-1]), ends[:-1]), xs, strict=True)
    sources = np.asarray(fn(*(part.reshape(x.shape[:-1]) for part, x in parts)))
    if _compat.interpreting_kernels():
        flat = jnp.concatenate([x.reshape(-1, THREADS) for x in xs])
        return _take_rows(flat, sources.ravel().tolist()).reshape(*sources.shape, THREADS)

    def pick(*values: np.ndarray) -> np.ndarray:
        return np.concatenate([v.ravel() for v in values])[sources.ravel()]

    return inline(pick, xs, sources.shape, xs[0].dtype)


def stack(xs: Sequence[jax.Array]) -> jax.Array:
    return regroup(lambda *xs: np.stack(xs), *xs)


def in_turn(*xs: jax.Array) -> jax.Array:
    """Registers [..., n] as [..., n * len(xs)], taking one from each of `xs` in turn."""
    return regroup(lambda *xs: np.stack(xs, -1).reshape(*xs[0].shape[:-1], -1), *xs)


def spread(x: jax.Array, like: jax.Array, axis: int = 0) -> jax.Array:
    """Broadcasts the registers of `x`, whose axes start at `axis`, to those of `like`."""
    after = (1,) * (like.ndim - x.ndim - axis)
    return regroup(lambda x: np.broadcast_to(x.reshape(x.shape + after), like.shape[:-1]), x)


def exchange(x: jax.Array, lanes: int) -> jax.Array:
    """`x` of the thread whose index differs in the bits of `lanes`, within a warp."""
    template = f"shfl.sync.bfly.b32 $0, $1, {lanes}, 31, -1;"
    return instruction(template, lambda x: x[..., jnp.arange(THREADS) ^ lanes], x, dtype=x.dtype)


def reduce(combine: Callable[..., jax.Array], x: jax.Array, axis: int = -1) -> jax.Array:
    """Reduces a thread's registers over one of their axes, in pairs."""
    parts = [regroup(lambda x, i=i: x.take(i, axis), x) for i in range(x.shape[:-1][axis])]
    while len(parts) > 1:
        parts = [functools.reduce(combine, parts[i : i + 2]) for i in range(0, len(parts), 2)]
    return parts[0]


def any_bits(x: jax.Array) -> jax.Array:
    """The OR of all a thread's int32. It lowers much faster than `reduce` would."""
    if _compat.interpreting_kernels():
        return jnp.bitwise_or.reduce(x.reshape(-1, THREADS))
    return inline(lambda x: [functools.reduce(arith.ori, x.flat)], [x], (), x.dtype)


def across_lanes(
    combine: Callable[..., jax.Array], x: jax.Array, lanes: int = 4, apart: int = 1
) -> jax.Array:
    """Reduces over a power of two of `lanes`, so far `apart`: by default, those that share a g."""
    for bit in range(lanes.bit_length() - 1):
        x = combine(x, exchange(x, apart << bit))
    return x


def across_warp(operation: str, x: jax.Array) -> jax.Array:
    """The "max" or "min" of a warp's int32."""

    def meaning(x: jax.Array) -> jax.Array:
        return getattr(x.reshape(*x.shape[:-1], 4, 32), operation)(-1).repeat(32, -1)

    return instruction(f"redux.sync.{operation}.s32 $0, $1, -1;", meaning, x, dtype=jnp.int32)


def ballot(x: jax.Array) -> jax.Array:
    """A scalar with a bit for each lane whose int32 is not 0. All warps must agree."""
    if _compat.interpreting_kernels():
        return ((x[:32] != 0).astype(jnp.int32) << lax.iota(jnp.int32, 32)).sum(dtype=jnp.int32)
    return _vote("{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;}", x)


def any_thread(x: jax.Array) -> jax.Array:
    """Whether any int32 of the warpgroup is not 0. It takes the barrier of a `PingPongBarrier`."""
    if _compat.interpreting_kernels():
        return jnp.any(x != 0)
    barrier = f"mov.u32 n, %tid.x; shr.u32 n, n, 7; add.u32 n, n, {FIRST_FREE_BARRIER};"
    vote = f"setp.ne.u32 p, $1, 0; bar.red.or.pred p, n, {THREADS}, p;"
    vote += " vote.sync.ballot.b32 $0, p, -1;"  # This shows ptxas that no warp diverges.
    return _vote(f"{{.reg .pred p; .reg .b32 n; {barrier} {vote}}}", any_bits(x)) != 0


def _vote(template: str, x: jax.Array) -> jax.Array:
    """The scalar that `template` gives every thread, from each one's int32."""
    result = plgpu.ShapeDtypeStruct((), jnp.int32, plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=[LAYOUT], return_type=result)
    def emit(_: Any, x: Any) -> Any:
        (bits,) = ptx(template, scalars_of(x))
        return mgpu.FragmentedArray.splat(bits, (), is_signed=True)

    return emit(x)


def synchronize() -> None:
    """A barrier of the warpgroup. `plgpu.commit_smem` adds a fence for TMA, which is slow."""
    if not _compat.interpreting_kernels():
        inline(mgpu.warpgroup_barrier, [])


def pin() -> None:
    """Keeps the loads so far ahead of what follows. ptxas would sink them to their first use."""
    if not _compat.interpreting_kernels():
        template = f"{{.reg .b32 low; mov.u32 low, %nsmid; {SCHEDULING_FENCE}}}"
        inline(lambda: ptx(template, [], 0), [])


def halves(words: jax.Array) -> jax.Array:
    """For the interpreter: the two bf16 of each word in float32, along a new last axis."""
    return lax.bitcast_convert_type(words, jnp.bfloat16).astype(jnp.float32)
