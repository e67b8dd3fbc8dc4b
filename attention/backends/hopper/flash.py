"""The fp8 flash kernel.

One warpgroup copies tiles of 128 keys, and three each attend for 64 queries, taking the
tensor cores in turn while the others run their softmax.

Every token keeps its own scales. A value's scale must multiply its weight before that is
rounded to fp8, so its log is added to the logit: the largest product is then exact, and no
token's rounding depends on another's size. Each tile's P V starts a fresh sum, which is added
into float32, as the tensor cores keep only 14 bits.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp import _compat
from mxfp._arrays import ceil_div, pad_to_multiple
from mxfp._formats import E4M3
from mxfp._qtensor import QTensor
from mxfp.attention._tokens import Tokens
from mxfp.attention.backends.protocol import Problem, Solution
from mxfp.backends.hopper import passes, warpgroups
from mxfp.backends.hopper.launch import Ref, launch
from mxfp.backends.hopper.tiling import SLAB
from mxfp.backends.hopper.wgmma import SWIZZLE, Relay, register_order, tensor_core_product

_KEYS, _STAGES, _WARPGROUPS = 128, 4, 3
_QUERIES = _WARPGROUPS * SLAB
_HEADROOM = 8  # The largest weight is 2^8, so that small ones stay within fp8's range.
_SMALLEST_VALUE_SCALE = 2.0**-96  # Its inverse is summed, and must not overflow.
_LOWEST = -1e30
LAB = {"relay": "qk", "split": 1, "fence": True}


class _Memory(NamedTuple):
    q: Ref  # [B, T, N, H]
    q_scales: Ref  # [B, N, T], times the softmax scale in base 2.
    k: Ref  # [B, S, K, H] or [B, K, S, H]
    v: Ref  # [B, K, H, S], in `register_order`.
    terms: Ref  # [B, K, tiles, 4, 128], from `_key_terms`.
    limits: Ref  # [B, T], in float32: one past each query's last key.
    tiles: Ref  # [B, blocks, 2]: how many tiles all of a block's queries see whole, and any see.
    out: Ref
    lse: Ref


class _Shared(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    terms: Ref
    buffers: Ref
    q_ready: Ref
    full: Ref
    empty: Ref


@dataclasses.dataclass(frozen=True)
class _Block:
    """A thread block's queries, of one head."""

    memory: _Memory
    shared: _Shared
    batch: jax.Array
    head: jax.Array
    row: jax.Array

    def tiles(self, whole: bool = False) -> jax.Array:
        return self.memory.tiles[self.batch, lax.div(self.row, _QUERIES), int(not whole)]


def _slot(tile: jax.Array) -> jax.Array:
    return tile & (_STAGES - 1)


def _copy(block: _Block, head_major: bool) -> None:
    memory, shared, batch = block.memory, block.shared, block.batch
    head = lax.div(block.head, memory.q.shape[2] // memory.v.shape[1])
    channels = pl.ds(0, 128)  # The copy engine pads a head of 64 with zeros.
    queries = memory.q.at[batch, pl.ds(block.row, _QUERIES), block.head, channels]
    plgpu.copy_gmem_to_smem(queries, shared.q, shared.q_ready)

    @pl.loop(0, block.tiles())
    def _(tile: jax.Array) -> None:
        slot, keys = _slot(tile), pl.ds(tile * _KEYS, _KEYS)
        plgpu.barrier_wait(shared.empty.at[slot])
        for source, ring in (
            (
                memory.k.at[batch, *((head, keys) if head_major else (keys, head)), channels],
                shared.k,
            ),
            (memory.terms.at[batch, head, tile], shared.terms),
            (memory.v.at[batch, head, :, keys], shared.v),
        ):
            plgpu.copy_gmem_to_smem(source, ring.at[slot], shared.full.at[slot])

    for slot in range(_STAGES):
        plgpu.barrier_wait(shared.empty.at[slot])


def _spread(vector: jax.Array, axis: int, columns: int = _KEYS) -> jax.Array:
    return plgpu.layout_cast(
        lax.broadcast_in_dim(vector, (SLAB, columns), [axis]), plgpu.Layout.WGMMA
    )


def _load(ref: Ref, axis: int) -> jax.Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def _add_tile(
    block: _Block,
    relay: Relay,
    q_scales: jax.Array,
    limits: jax.Array | None,
    tile: jax.Array,
    state: Any,
) -> Any:
    """One step of the online softmax. `limits` masks each query's later keys."""
    (top, total, weighted), shared, slot = state, block.shared, _slot(tile)

    def term(index: int) -> jax.Array:
        return _spread(_load(shared.terms.at[slot, index], 1), 1)

    r = LAB["relay"]
    first, second = {
        "qk": (relay, None),
        "pv": (None, relay),
        "both": (relay, relay),
        "none": (None, None),
        "turn": (Relay(None, relay.next), Relay(relay.own, None)),
    }[r]
    plgpu.barrier_wait(shared.full.at[slot])
    queries = shared.q.at[pl.ds(lax.axis_index("warpgroup") * SLAB, SLAB)]
    depth = block.memory.q.shape[3]
    scores = tensor_core_product(queries, shared.k.at[slot], depth=depth, relay=first)
    logits = scores * term(0) * _spread(q_scales, 0) + term(1)
    if limits is not None:
        logits = jnp.where(term(3) < _spread(limits, 0), logits, -jnp.inf)
    new_top = jnp.maximum(top, logits.max(axis=1) - _HEADROOM)
    weights, decay = jnp.exp2(logits - _spread(new_top, 0)), jnp.exp2(top - new_top)
    total = total * decay + (weights * term(2)).sum(axis=1)
    product = tensor_core_product(
        weights.astype(E4M3), shared.v.at[slot], relay=second, after_adds=LAB["fence"]
    )
    plgpu.barrier_arrive(shared.empty.at[slot])
    return new_top, total, weighted * _spread(decay, 0, weighted.shape[1]) + product


def _attend(block: _Block) -> None:
    memory, shared, warpgroup = block.memory, block.shared, lax.axis_index("warpgroup")
    row, width = block.row + warpgroup * SLAB, memory.out.shape[3]
    rows = block.batch, block.head, pl.ds(row, SLAB)
    for slot in range(_STAGES):
        plgpu.barrier_arrive(shared.empty.at[slot])
    relay, q_scales = Relay.start(warpgroup, _WARPGROUPS), _load(memory.q_scales.at[rows], 0)
    add_tile = functools.partial(_add_tile, block, relay, q_scales)
    zeros = plgpu.layout_cast(jnp.zeros(SLAB, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
    state = zeros + _LOWEST, zeros, _spread(zeros, 0, width)
    tiles = block.tiles()
    whole = block.tiles(whole=True)
    plgpu.barrier_wait(shared.q_ready)
    state = lax.fori_loop(0, whole, functools.partial(add_tile, None), state)
    limits = _load(memory.limits.at[block.batch, rows[2]], 0)
    top, total, weighted = lax.fori_loop(whole, tiles, functools.partial(add_tile, limits), state)

    out = weighted * _spread(1 / jnp.where(total != 0, total, 1), 0, width)
    corner = block.batch, pl.ds(row, SLAB), block.head
    warpgroups.store_slab(out, shared.buffers.at[warpgroup], memory.out, corner, 0)
    _compat.store_in_any_layout(memory.lse.at[rows], top * math.log(2) + jnp.log(total))


def _kernel(head_major: bool, *refs: Ref, **scratch: Ref) -> None:
    memory, index = _Memory(*refs), lax.axis_index("block")
    batch, length, heads, _ = memory.q.shape
    # The last queries have the most keys, and go first.
    row = (ceil_div(length, _QUERIES) - 1 - lax.div(index, batch * heads)) * _QUERIES
    place = lax.rem(lax.div(index, heads), batch), lax.rem(index, heads), row
    block = _Block(memory, _Shared(**scratch), *place)
    warpgroups.specialize(_WARPGROUPS, lambda: _copy(block, head_major), lambda: _attend(block))


def _row_scaled(tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """e4m3 values with the leaves' axes, and a scale for each token as [B, heads, length]."""
    q = tokens.tensor()
    assert isinstance(q, QTensor)
    shape = q.shape
    if q.format.scale == "e8m0":
        q = passes.fold(jax.tree.map(lambda x: x.reshape(1, -1, x.shape[3]), q), transposed=False)
    scales = q.scales.reshape(shape[:3])
    return q.values.reshape(shape), scales if tokens.head_major else scales.mT


def _turn_values(values: jax.Array, head_major: bool, lengths: jax.Array | None) -> jax.Array:
    """[B, K, H, S], as the tensor cores need. Past a row's length, even NaN becomes zero."""
    axis = 2 if head_major else 1
    if lengths is not None:
        live = lax.broadcasted_iota(jnp.int32, values.shape, axis) < lengths[:, None, None, None]
        values = jnp.where(live, values.view(jnp.uint8), 0).view(E4M3)
    values = pad_to_multiple(values, {axis: passes.MX_BLOCK})
    flat = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
    turned = passes.make_contiguous(flat.mT, register_order(passes.MX_BLOCK))
    return turned.reshape(len(values), -1, values.shape[3], values.shape[axis])


def _key_terms(k_scales: jax.Array, v_scales: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """For each key: its scale, the log and the inverse of its value's scale, and its position."""
    k_scales, v_scales = (pad_to_multiple(x, {2: _KEYS}) for x in (k_scales, v_scales))
    positions = lax.broadcasted_iota(jnp.int32, k_scales.shape, 2)
    if lengths is not None:
        v_scales = jnp.where(positions < lengths[:, None, None], v_scales, 1)
    v_scales = jnp.maximum(v_scales, _SMALLEST_VALUE_SCALE)
    terms = k_scales, jnp.log2(v_scales), 1 / v_scales, positions.astype(jnp.float32)
    return jnp.stack([term.reshape(*term.shape[:2], -1, _KEYS) for term in terms], axis=3)


def _limits(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """`_Memory.limits` and `_Memory.tiles`."""
    length, blocks = problem.q.length, ceil_div(problem.q.length, _QUERIES)
    queries = jnp.minimum(jnp.arange(blocks * _QUERIES), length - 1)
    limits = problem.visibility.bounds(queries, problem.k.length)[1]
    limits = jnp.broadcast_to(limits, (problem.batch, len(queries)))
    by_block = limits.reshape(problem.batch, blocks, _QUERIES)
    tiles = jnp.stack([by_block.min(axis=2), by_block.max(axis=2) + _KEYS - 1], axis=2) // _KEYS
    return limits.astype(jnp.float32), tiles.astype(jnp.int32)


def _scratch(value_dim: int, dtype: np.dtype) -> dict[str, Any]:
    def swizzled(*shape: int) -> Any:
        return plgpu.SMEM((*shape, 128), E4M3, transforms=(SWIZZLE,))

    return _Shared(
        q=swizzled(_QUERIES),
        k=swizzled(_STAGES, _KEYS),
        v=swizzled(_STAGES, value_dim),
        terms=plgpu.SMEM((_STAGES, 4, _KEYS), jnp.float32),
        buffers=warpgroups.store_buffers(_WARPGROUPS, dtype),
        q_ready=plgpu.Barrier(num_arrivals=1),
        full=plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
        empty=plgpu.Barrier(num_arrivals=_WARPGROUPS, num_barriers=_STAGES),
    )._asdict()


def run(problem: Problem) -> Solution:
    assert problem.v is not None
    (q, q_scales), (k, k_scales), (v, v_scales) = map(
        _row_scaled, (problem.q, problem.k, problem.v)
    )
    (batch, length, heads, _), lengths = q.shape, problem.visibility.key_lengths
    q_scales = pad_to_multiple(q_scales * (problem.scale / math.log(2)), {2: _QUERIES})
    v = _turn_values(v, problem.v.head_major, lengths)
    dtype = problem.out_dtype if problem.out_dtype.itemsize == 2 else np.dtype(np.float32)
    out, lse = launch(
        functools.partial(_kernel, problem.k.head_major),
        [q, q_scales, k, v, _key_terms(k_scales, v_scales, lengths), *_limits(problem)],
        [
            jax.ShapeDtypeStruct((batch, length, heads, problem.value_dim), dtype),
            jax.ShapeDtypeStruct(q_scales.shape, jnp.float32),
        ],
        approx_math=True,
        scratch_types=_scratch(problem.value_dim, dtype),
        grid=(q_scales.size // (_QUERIES),),
        grid_names=("block",),
        num_threads=_WARPGROUPS + 1,
        thread_name="warpgroup",
        kernel_name="mxfp_flash",
    )
    return Solution(out.astype(problem.out_dtype), lse[..., :length])
