"""How the flash kernels round floats to e4m3: under a power-of-two scale for each token.

A scale for each key costs the forward pass a quarter more time, so a tile's keys share one where
they can, and so do its values. It comes from the tile's first token, and so no token's rounding
depends on a later one. A key that is its own center is zero, and leaves that to the next.
The tokens that share it are those within a factor of 8 of that one.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxfp._arrays import ceil_div, next_power_of_two, pad_to_multiple, repeat_to
from mxfp._mosaic.indices import Index
from mxfp._mosaic.intrinsics import rearrange, round_to_carriers
from mxfp._mosaic.launch import Ref, launch
from mxfp._mosaic.transfers import gather_patch, load_patch, load_window, store_patch, store_window
from mxfp._mosaic.wgmma import register_order
from mxfp._numerics import rounding
from mxfp._numerics.formats import E4M3, Format, Quantizer, element_of
from mxfp.attention._centers import Centers, difference, is_center
from mxfp.backends.quantize.geometry import ROWS, WITHIN, Geometry

KEYS = 128  # In a tile.
MXFP8 = Quantizer("mxfp8")
_RUN = 16  # The tokens that a thread has, which is what one store of the values takes.
# A token takes the shared scale if its size is within this many binades of the first token's.
# Its elements then keep all their bits down to 1/224 of its largest.
_REACH = 3


def encode(x: jax.Array, scales: jax.Array) -> jax.Array:
    """In e4m3, for power-of-two `scales`."""
    normalized = rounding.normalize(x.astype(jnp.float32), scales, MXFP8.format)
    return round_to_carriers(normalized, element_of(MXFP8.format))


def _value_factor(first: jax.Array) -> jax.Array:
    """What brings the `first` token's largest magnitude to 448 times a power of two.

    "fp8" values are multiplied by this before they are rounded. Values that cluster around a
    power of two would otherwise round down more than up, which biases the result.
    """
    bits = lax.bitcast_convert_type(first, jnp.int32) & 0x007FFFFF | 0x3F800000
    mantissa = lax.bitcast_convert_type(bits, jnp.float32)
    return rounding.divide(jnp.full_like(mantissa, 0.875), mantissa)


def as_rounded(q: jax.Array, k: jax.Array, v: jax.Array, format: Format) -> list[jax.Array]:
    """Float32 [B, length, heads, H] as the kernels round them, but for the smallest elements."""
    to_e4m3 = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=3)
    if format.scale == "e8m0":
        return list(map(to_e4m3, (q, k, v)))
    firsts = rounding.max_magnitude(v[:, ::KEYS], 3)
    factors = repeat_to(_value_factor(firsts), KEYS, 1, v.shape[1])[..., None]
    return [to_e4m3(q), to_e4m3(k), to_e4m3(v * factors) / factors]


def _geometry(channels: int, run: int = _RUN) -> Geometry:
    """The channels are the rows, of which there are a power of two."""
    return Geometry((1, 4, 1), (16, 2, 1), (next_power_of_two(channels) // 16, 1, run))


def _over_tile(x: jax.Array, geometry: Geometry) -> jax.Array:
    """A value for each token, over its channels."""
    each = lax.broadcast_in_dim(x, geometry.shape, (1, 2))
    return plgpu.layout_cast(each, geometry.layout(WITHIN))


def _load_tile(source: Ref, start: jax.Array) -> jax.Array:
    geometry, corner = _geometry(source.shape[1]), (jnp.int32(0), start)
    x = load_patch(source, (1, 0), corner, geometry.shape, geometry.layout(ROWS))
    return rearrange(x, geometry.layout(ROWS), geometry.layout(WITHIN))


def _centers(keys: Ref, lines: jax.Array, geometry: Geometry) -> jax.Array:
    """`as_center` of the `keys` that `lines` names, for each token and channel of `geometry`."""
    by_channel, by_token = geometry.layout(ROWS), geometry.layout(WITHIN)
    first = gather_patch(keys, jnp.int32(0), rearrange(lines, by_token, by_channel), by_channel)
    first = rearrange(first, by_channel, by_token).astype(jnp.float32)
    first = jnp.where(jnp.abs(first) < jnp.inf, first, 0)
    mean_square = (first * first).sum(axis=ROWS) * (1 / keys.shape[1])
    is_kept = is_center(rounding.max_magnitude(first, ROWS), mean_square).astype(jnp.float32)
    return (first * _over_tile(is_kept, geometry)).astype(keys.dtype)


def _centered(x: jax.Array, keys: Ref, firsts: Ref | None) -> jax.Array:
    """A tile of `keys`, as `centered` gives it."""
    geometry, short = _geometry(keys.shape[1]), _geometry(keys.shape[1], run=2)

    def less(centers: jax.Array) -> jax.Array:
        return difference(x, centers, x.dtype)

    def less_one(line: jax.Array | int) -> jax.Array:
        """A thread then need not work out a center for each of its tokens."""
        lines = plgpu.layout_cast(jnp.full(short.shape, line, jnp.int32), short.layout())
        centers = _centers(keys, lines, short)
        return less(rearrange(centers, short.layout(), geometry.layout(), [0] * _RUN))

    if firsts is None:
        return less_one(0)
    lines = load_window(firsts, (0, 1), geometry.layout().reduce(ROWS))
    line = firsts[0, 0]
    return lax.cond(
        (lines ^ line).max(axis=1).max() == 0,
        lambda: less_one(line),
        lambda: less(_centers(keys, _over_tile(lines, geometry), geometry)),
    )


def _round_tile(
    x: jax.Array, target: Ref, start: jax.Array, turns: bool, has_factor: bool
) -> tuple[jax.Array, jax.Array]:
    """Rounds a tile of one head. Gives its tokens' scales, and 1 where one is not shared."""
    geometry, corner = _geometry(len(x)), (jnp.int32(0), start)
    by_channel, by_token = geometry.layout(ROWS), geometry.layout(WITHIN)
    amax = rounding.max_magnitude(x, ROWS)
    over_tile = functools.partial(_over_tile, geometry=geometry)
    run, token = (
        plgpu.broadcasted_iota(jnp.int32, amax.shape, axis, layout=by_token.reduce(ROWS))
        for axis in (0, 1)
    )

    def bits_of(place: int) -> jax.Array:
        return (
            jnp.where(run * _RUN + token == place, rounding.magnitude_bits(amax), 0)
            .max(axis=1)
            .max()
        )

    bits = bits_of(0)
    bits = bits if turns else jnp.where(bits == 0, bits_of(1), bits)
    first = lax.bitcast_convert_type(bits, jnp.float32)
    factor = _value_factor(first) if has_factor else 1
    own, anchor = (rounding.choose_scale_code(y * factor, MXFP8) for y in (amax, first))
    shared = jnp.minimum(anchor + _REACH, 254)
    fits = (own <= shared) & (own >= shared - 2 * _REACH)
    fits = fits if turns else fits | (amax == 0)
    scales = rounding.scale_from_code(jnp.where(fits, shared, own))
    if turns:  # Or a weight of zero would not hide a NaN.
        x = jnp.where(over_tile(scales == scales), x.astype(jnp.float32) * factor, 0)
        values = rearrange(encode(x, over_tile(scales)), by_token, by_token, register_order(_RUN))
        store_patch(target, (0, 1), corner, (), by_token, values)
    else:
        values = rearrange(encode(x, over_tile(scales)), by_token, by_channel)
        store_patch(target, (1, 0), corner, (), by_channel, values)
    return scales / factor, 1 - fits.astype(jnp.int32)


def round_tiles(
    k: jax.Array,
    v: jax.Array,
    centers: Centers,
    format: Format,
    terms_of: Callable[..., list[jax.Array]],
) -> list[jax.Array]:
    """Keys [B, K, S, H], values [B, K, H, S] and terms [B, K, tiles, terms, 128], in one launch.

    Args:
      terms_of: takes the keys' scales, the values', and 1 where a tile shares both.
    """

    def kernel(index: Index, k: Ref, v: Ref, *refs: Ref) -> None:
        (batch, tile, head), (*groups, keys, values, terms) = index, refs
        start, source = tile * KEYS, k.at[batch, :, head]
        x = _load_tile(source, start)
        if centers.pending:
            own = (
                groups[0].at[batch, head if groups[0].shape[1] > 1 else 0, tile] if groups else None
            )
            x = _centered(x, source, own)
        k_scales, k_strays = _round_tile(x, keys.at[batch, head], start, False, False)
        x, has_factor = _load_tile(v.at[batch, :, head], start), format.scale != "e8m0"
        v_scales, v_strays = _round_tile(x, values.at[batch, head], start, True, has_factor)
        is_shared = 1 - (k_strays | v_strays).max(axis=1).max()
        layout = _geometry(k.shape[3]).layout().reduce(ROWS)
        for i, term in enumerate(terms_of(k_scales, v_scales, jnp.full_like(k_scales, is_shared))):
            store_window(terms.at[batch, head, tile, i], (0, 1), layout, term)

    batch, length, heads, _ = k.shape
    tiles, count = ceil_div(length, KEYS), len(jax.eval_shape(terms_of, 1.0, 1.0, 1.0))
    types = [
        jax.ShapeDtypeStruct((batch, heads, tiles * KEYS, k.shape[3]), E4M3),
        jax.ShapeDtypeStruct((batch, heads, v.shape[3], tiles * KEYS), E4M3),
        jax.ShapeDtypeStruct((batch, heads, tiles, count, KEYS // _RUN, _RUN), jnp.float32),
    ]
    groups = [
        pad_to_multiple(firsts.mT, {2: KEYS}).reshape(batch, -1, tiles, KEYS // _RUN, _RUN)
        for firsts in jax.tree.leaves(centers.firsts)
    ]
    keys, values, terms = launch(
        kernel,
        [k, v, *groups],
        types,
        (batch, tiles, heads),
        approx_math=True,
        kernel_name="mxfp_round_tiles",
    )
    return [keys, values, lax.collapse(terms, 4)]
