"""Integer weights of GPTQ, AWQ and compressed-tensors, as QTensors whose leaves stay on disk."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mxfp._arrays import ceil_div
from mxfp._checkpoints.schemes import REMEDY, StatedBlocks, group_finder
from mxfp._checkpoints.tensors import Entry
from mxfp._checkpoints.words import WORD_BITS, Recoded
from mxfp._numerics.formats import ELEMENTS, Format, is_wide_float
from mxfp._numerics.layout import misfit
from mxfp._numerics.qtensor import QTensor

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # The place in a word of each of its eight columns.
_LAST_BORROWING_GPTQMODEL = (7, 3)


class _Layer(NamedTuple):
    """A layer, which takes its tensors out of `left`. `group` is its own part of `settings`."""

    prefix: str
    left: dict[str, Entry]
    settings: Mapping[str, Any]
    stated: StatedBlocks
    group: Mapping[str, Any]

    def take(self, kind: str, owner: Entry) -> Entry:
        if (name := self.prefix + kind) not in self.left:
            owner.refuse(f"its {name!r} is missing. Load the whole folder, with every shard.")
        return self.left.pop(name)

    def take_if_there(self, kind: str) -> Entry | None:
        return self.left.pop(self.prefix + kind, None)


class _Weight(NamedTuple):
    """A matrix [out, in], with unsigned codes and zero points. By default, zero is in the middle.

    Attributes:
      bytes_: the codes of each row, the earliest in the lowest bits.
      scales, zero_points: [out, groups].
      group: the length of a group, if the tensors state it.
    """

    bits: int
    length: int
    bytes_: Recoded
    scales: Recoded
    zero_points: Recoded | None
    group: int | None = None


def _check_words(values: Entry, scales: Entry, zeros: Entry, words: int, fits: bool) -> None:
    if not fits or zeros.shape != (scales.shape[0], words):
        values.refuse(
            f"its words {values.shape}, scales {scales.shape} and zeros {zeros.shape} are not "
            f"those of 4 or 8 bits in this scheme. {REMEDY}"
        )


def _take_matrices(layer: _Layer, values: Entry) -> tuple[Entry, Entry]:
    scales, zeros = (layer.take(kind, values) for kind in ("scales", "qzeros"))
    for entry in (values, zeros, scales):
        if entry.ndim != 2 or not entry.size or (entry is not scales and entry.dtype != np.int32):
            entry.refuse(f"{entry.dtype} {entry.shape} is an unknown packing. {REMEDY}")
    return scales, zeros


def _gptqmodel_release(settings: Mapping[str, Any]) -> tuple[int, ...] | None:
    match = re.search(r"gptqmodel:(\d+)\.(\d+)", str(settings.get("meta")), re.IGNORECASE)
    return tuple(map(int, match.groups())) if match else None


def _gptq_zeros(zeros: Entry, bits: int, rows: int, settings: Mapping[str, Any]) -> Recoded:
    """The first version of the format stores each less one, and producers differ on 0 - 1."""
    words, largest, release = Recoded.of(zeros), 2**bits - 1, _gptqmodel_release(settings)
    if "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format")):
        return words.codes(bits, rows)
    if release and release <= _LAST_BORROWING_GPTQMODEL:  # It subtracts from the whole word.
        ones = np.uint32((2**WORD_BITS - 1) // largest)
        return words.map(lambda x: x.view(np.uint32) + ones).codes(bits, rows)
    if release and (words.codes(bits, rows)[()] == largest).any():
        zeros.refuse(
            "it has a zero point of 0, which releases of GPTQModel store in different ways. "
            "Save the model with format='gptq_v2'."
        )
    return words.codes(bits, rows).map(lambda x: (x + 1) & largest)


def _gptq_group(order: Entry, length: int, count: int) -> int:
    groups = order[()]
    size = max(int(np.count_nonzero(groups == 0)), 1)
    if groups.shape != (length,) or ceil_div(length, size) != count:
        order.refuse(f"it does not put {length} columns into {count} groups. Get the file again.")
    if (groups != np.arange(length) // size).any():
        order.refuse(
            "its groups are not runs of neighbouring columns, as with GPTQ's desc_act, and a "
            "QTensor cannot hold those. Use a checkpoint without desc_act, or with static_groups."
        )
    return size


def _gptq(layer: _Layer, values: Entry) -> _Weight:
    scales, zeros = _take_matrices(layer, values)
    (count, rows), order = scales.shape, layer.take_if_there("g_idx")
    bits = 8 if zeros.shape[1] * 4 == rows else 4  # A config may give each layer its own.
    _check_words(values, scales, zeros, ceil_div(rows * bits, WORD_BITS), values.shape[1] == rows)
    length = values.shape[0] * WORD_BITS // bits
    bytes_ = Recoded.of(values).mT.codes(8, 4 * values.shape[0])
    zero_points = _gptq_zeros(zeros, bits, rows, layer.settings).mT
    group = _gptq_group(order, length, count) if order else None
    return _Weight(bits, length, bytes_, Recoded.of(scales).mT, zero_points, group)


def _awq(layer: _Layer, values: Entry) -> _Weight:
    scales, zeros = _take_matrices(layer, values)
    (length, words), rows = values.shape, scales.shape[1]
    _check_words(values, scales, zeros, words, 8 * words == rows and length % 2 == 0)
    codes, zero_points = (Recoded.of(x).codes(4, rows, _AWQ_ORDER).mT for x in (values, zeros))
    return _Weight(4, length, codes.paired(), Recoded.of(scales).mT, zero_points)


def _by_rows(entry: Entry, shape: Sequence[int]) -> Recoded:
    """Scales or zero points as [out, groups]. The tensor's one is repeated for each row."""
    if entry.size == 1:
        return Recoded.constant(entry[()].reshape(1)[0], (*shape[:-1], 1))
    return Recoded.of(entry.reshape((*entry.shape, 1)) if entry.shape == shape[:-1] else entry)


def _unsigned(signed: Recoded, bits: int) -> Recoded:
    return signed.map(lambda x: x.astype(np.uint8) + np.uint8(1 << bits - 1))


def _take_zero_points(layer: _Layer, values: Entry) -> Entry | None:
    weights = layer.group.get("weights") or {}
    if weights.get("symmetric") is False:
        return layer.take("weight_zero_point", values)
    return layer.take_if_there("weight_zero_point")


def _pack_quantized(layer: _Layer, values: Entry) -> _Weight:
    shape = tuple(layer.take("weight_shape", values)[()].ravel().tolist())
    widths = (
        bits
        for bits in (4, 8)
        if len(shape) > 1 and values.shape == (*shape[:-1], ceil_div(shape[-1] * bits, WORD_BITS))
    )
    if not (bits := next(widths, None)):
        values.refuse(f"its words {values.shape} are not {shape} in 4 or 8 bits. {REMEDY}")
    scales, zero_points = _by_rows(layer.take("weight_scale", values), shape), None
    if (zeros := _take_zero_points(layer, values)) and zeros.dtype == np.int32:
        if zeros.shape != (*shape[:-2], ceil_div(shape[-2] * bits, WORD_BITS), scales.shape[-1]):
            zeros.refuse(f"its words {zeros.shape} do not fit {shape}. Get the file again.")
        zero_points = Recoded.of(zeros).mT.codes(bits, shape[-2]).mT
    elif zeros:
        zero_points = _unsigned(_by_rows(zeros, shape), bits)
    bytes_ = Recoded.of(values).codes(8, ceil_div(shape[-1] * bits, 8))
    return _Weight(bits, shape[-1], bytes_, scales, zero_points)


def _int_quantized(layer: _Layer, values: Entry) -> _Weight:
    """Each code has a byte, however few bits it needs."""
    scales = _by_rows(layer.take("weight_scale", values), values.shape)
    zeros = _take_zero_points(layer, values)
    zero_points = _unsigned(_by_rows(zeros, values.shape), 8) if zeros else None
    return _Weight(8, values.shape[-1], _unsigned(Recoded.of(values), 8), scales, zero_points)


def _block(weight: _Weight, layer: _Layer, values: Entry) -> Any:
    *rows, count = weight.scales.shape
    if tuple(rows) == weight.bytes_.shape[:-1] and count:
        if count == 1:
            return "row"
        own = (layer.group.get("weights") or {}).get("group_size")
        whole = None if weight.length % count else weight.length // count
        sizes = weight.group, own, *(block[1] for block in layer.stated.all), whole
        if size := next((n for n in sizes if n and ceil_div(weight.length, n) == count), None):
            return int(size)
    values.refuse(
        f"its scales {weight.scales.shape} are not those of rows or of groups within them, and a "
        f"QTensor has no other blocks of integers. {REMEDY}"
    )


def _as_qtensor(weight: _Weight, layer: _Layer, values: Entry, dtype: str) -> QTensor:
    format = Format(f"int{weight.bits}", _block(weight, layer, values), "f32")
    element, middle = ELEMENTS[format.element], np.uint8(1 << weight.bits - 1)
    if not jnp.issubdtype(weight.scales.dtype, jnp.floating):
        values.refuse(f"its scales are {weight.scales.dtype}, which is an unknown scheme. {REMEDY}")
    scales: Any = weight.scales.map(lambda x: x.astype(np.float32) / np.float32(element.unit))
    codes: Any = weight.bytes_
    zeros: Any = weight.zero_points or Recoded.constant(middle, scales.shape)
    if not element.has_zero_point:
        if (zeros[()] != middle).any():
            values.refuse(
                "it has a byte for each code, and zero points, which only packed int4 can have. "
                "Use a symmetric checkpoint, or a packed 4-bit one."
            )
        codes, zeros = codes.map(lambda x: (x - middle).view(np.int8)), None
    pad = -weight.length % element.group
    return QTensor(codes, scales, None, format, -1, jnp.dtype(dtype), pad, None, zeros)


def take_weights(
    scheme: str,
    left: dict[str, Entry],
    settings: Mapping[str, Any],
    stated: StatedBlocks,
    dtype_of: Callable[[Entry, str], str],
) -> Iterator[tuple[str, QTensor]]:
    """Takes the integer weights of a scheme out of `left`, as QTensors with their names."""
    group_of = group_finder(settings)
    for name, values in list(left.items()):
        module, dot, kind = name.rpartition(".")
        has_float_scale = (scale := left.get(f"{name}_scale")) and is_wide_float(scale.dtype)
        match scheme, kind, values.dtype.name:
            case "GPTQ", "qweight", _:
                read = _gptq
            case "AWQ", "qweight", _:
                read = _awq
            case "compressed-tensors", "weight_packed", "int32":
                read = _pack_quantized
            case "compressed-tensors", "weight", "int8" if values.ndim > 1 and has_float_scale:
                read = _int_quantized
            case _:
                continue
        del left[name]
        layer = _Layer(module + dot, left, settings, stated, group_of(module))
        if (loaded_as := f"{layer.prefix}weight") in left:
            values.refuse(f"the checkpoint has {loaded_as!r} as well. Keep only one of them.")
        q = _as_qtensor(read(layer, values), layer, values, dtype_of(values, loaded_as))
        if problem := misfit(q, "Get the file again."):
            values.refuse(problem)
        yield loaded_as, q
