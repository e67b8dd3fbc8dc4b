"""Quantize and fold passes."""
import functools
import jax, jax.numpy as jnp, numpy as np
from jax import lax
from mxfp import _compat, _packing, _rounding
from mxfp._formats import *
from mxfp._encoding import block_amax
from mxfp.backends import folding
from mxfp.backends.hopper.chunks import *
S = jax.ShapeDtypeStruct

def _cast(x, element):
    if not element.is_fp8 or _compat.interpreting_kernels():
        x = _rounding.round_to(x, element)
    return _packing.to_carrier(x, element)

def _amax_bits(x):
    return _rounding.magnitude_bits(x).max(axis=WITHIN)

def quantize_blocks(x, quantizer, tin, tout, geometry, per):
    format, element = quantizer.format, element_of(quantizer.format)
    b = format.block
    x = x.reshape(*x.shape[:2], -1, b) if not tin else jnp.moveaxis(x.mT.reshape(x.shape[0], -1, b, x.shape[1]), -1, 1)
    def _quantize(chunks, source, values, scales):
        for chunk, v in zip(chunks, [c.load(source) for c in chunks]):
            amax = _rounding.from_magnitude_bits(_amax_bits(v), v.dtype)
            stored = _rounding.choose_scale(amax, quantizer)
            scale = _rounding.scale_from_code(_rounding.choose_scale_code(amax, quantizer)) if format.scale == "e8m0" else stored
            y = _rounding.normalize(v.astype(jnp.float32), chunk.spread(scale), format)
            chunk.store(values, chunk.pack(_cast(y, element), element))
            chunk.store(scales, stored)
    v, s = run_pass(_quantize, geometry, per, dict(source=Buffer(x, tin)), dict(
        values=Buffer(S((*x.shape[:3], b * element.bits // 8), element.storage), tout), scales=Buffer(S(x.shape[:3], SCALE_DTYPES[format.scale]), tout)))
    return (jnp.moveaxis(v, 1, -1), jnp.moveaxis(s, 1, -1)) if tout else (v, s)

def _split(x, b, tin):
    return x.reshape(*x.shape[:2], -1, b) if not tin else jnp.moveaxis(x.mT.reshape(x.shape[0], -1, b, x.shape[1]), -1, 1)

def quantize_rows(x, quantizer, tin, geometry, per):
    format, element = quantizer.format, element_of(quantizer.format)
    mx = format.scale == "e8m0"
    out = element_of(folding.folded_format(format))
    inputs = dict(source=Buffer(_split(x, 32, tin), tin))
    if tin:
        inputs["amax"] = Buffer(block_amax(x.mT, (1, x.shape[2], 1))[:, 0])
    def _rows(chunks, source, values, scales, amax=None):
        loaded = [c.load(source) for c in chunks]
        bits = [_amax_bits(v) for v in loaded] if mx or amax is None else [None] * len(chunks)
        if amax is None:
            if not mx:
                top = functools.reduce(jnp.maximum, map(_rounding.magnitude_bits, loaded)).max(axis=WITHIN)
            else:
                top = functools.reduce(jnp.maximum, bits)
            row_amax = _rounding.from_magnitude_bits(top.astype(jnp.int32).max(axis=BLOCKS).astype(top.dtype), x.dtype)
        else:
            row_amax = chunks[0].load(amax)
        if mx:
            row = folding.row_code(_rounding.choose_scale_code(row_amax, quantizer), format)
            scale = _rounding.scale_from_code(row)
        else:
            scale = _rounding.choose_scale(row_amax, quantizer)
        for chunk, v, b in zip(chunks, loaded, bits):
            v = v.astype(jnp.float32)
            if mx:
                code = _rounding.choose_scale_code(_rounding.from_magnitude_bits(b, x.dtype), quantizer)
                y = _rounding.normalize(v, chunk.spread(_rounding.scale_from_code(code)), format)
                y = _packing.from_carrier(_cast(y, element), element) if element.is_fp8 else _rounding.round_to(y, element)
                y = y * chunk.spread(folding.block_factor(code, chunk.spread(row, 2)))
            else:
                y = _rounding.normalize(v, chunk.spread(scale), format)
            chunk.store(values, _cast(y, out))
        chunks[0].store(scales, scale)
    return run_pass(_rows, geometry, per, inputs, dict(values=Buffer(S(inputs["source"].data.shape, out.storage)), scales=Buffer(S(x.shape[:2], jnp.float32))))

def fold(v, s, format, tin, geometry, per):
    element, out = element_of(format), element_of(folding.folded_format(format))
    inputs = dict(source=Buffer(_split(v, 4 * element.bits, tin), tin), codes=Buffer(s, tin))
    if tin:
        inputs["largest"] = Buffer(_rounding.scale_codes(s.mT).max(1))
    def _fold(chunks, source, codes, values, scales, largest=None):
        cs = [_rounding.scale_codes(c.load(codes)) for c in chunks]
        loaded = [c.load(source) for c in chunks]
        top = functools.reduce(jnp.maximum, cs).max(axis=BLOCKS) if largest is None else chunks[0].load(largest)
        row = folding.row_code(top, format)
        for chunk, x, code in zip(chunks, loaded, cs):
            y = _packing.from_carrier(chunk.unpack(x, element), element)
            y = folding.slide(y, chunk.spread(folding.block_factor(code, chunk.spread(row, 2))), format)
            chunk.store(values, _cast(y, out))
        chunks[0].store(scales, _rounding.scale_from_code(row))
    return run_pass(_fold, geometry, per, inputs, dict(values=Buffer(S((*s.shape, 32), out.storage)), scales=Buffer(S(s.shape[:2], jnp.float32))))
