"""A layer of an export, and how compressed-tensors describes its formats."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from mxfp._checkpoints import writing
from mxfp._checkpoints.experts import EXPERT, STACK
from mxfp._numerics.formats import FORMATS, INT4_MIDDLE, Format, element_of
from mxfp._numerics.qtensor import QTensor

# compressed-tensors' QuantizationArgs, as a config holds them.
Arguments: TypeAlias = Mapping[str, Any]
_PACKINGS = {
    FORMATS["mxfp8"]: "mxfp8-quantized",
    FORMATS["mxfp6"]: "mxfp6-pack-quantized",
    FORMATS["mxfp4"]: "mxfp4-pack-quantized",
    FORMATS["nvfp4"]: "nvfp4-pack-quantized",
}
_SCALE_DTYPES = {"e8m0": "torch.uint8", "e4m3": "torch.float8_e4m3fn"}


class Layer(NamedTuple):
    """A matrix, by the name of its module. If it is in floats, it has no format."""

    name: str
    shape: tuple[int, ...]
    format: Format | None = None
    tensor_scale: float | None = None
    inputs: Arguments | None = None
    outputs: Arguments | None = None
    symmetric: bool = True

    @property
    def packing(self) -> str | None:
        """Servers take int8 in plain bytes if its activations are quantized, and else in words."""
        if self.format and self.format.element == "int8" and self.inputs:
            return "int-quantized"
        return None if self.format is None else packing_of(self.format)

    @property
    def is_repacked(self) -> bool:
        """Whether its elements are under `weight_packed`."""
        return "pack-" in (self.packing or "")

    @property
    def is_expert(self) -> bool:
        return bool(EXPERT.search(self.name))


def _is_symmetric(q: QTensor) -> bool:
    return q.zero_points is None or bool((writing.to_host(q.zero_points) == INT4_MIDDLE).all())


def layers_of(tensors: Mapping[str, Any]) -> list[Layer]:
    """Zero points are left out only if no layer needs them, so that fused layers stay alike."""
    layers = []
    none_needed = all(_is_symmetric(x) for x in tensors.values() if isinstance(x, QTensor))
    for name, x in tensors.items():
        module = name.removesuffix(".weight")
        if isinstance(x, QTensor):
            scale = None if x.tensor_scale is None else x.tensor_scale.item()
            symmetric = none_needed or x.zero_points is None
            layers.append(Layer(module, x.shape, x.format, scale, symmetric=symmetric))
        elif x.ndim == 2 and module != name:
            layers.append(Layer(module, x.shape))
        elif x.ndim == 3 and (match := STACK.fullmatch(name)):  # vLLM asks about the first expert.
            layers.append(Layer(f"{match[1]}.0.{match[2]}", x.shape))
    return layers


def is_integer(format: Format) -> bool:
    return format.scale == "f32" and not element_of(format).is_float


def packing_of(format: Format) -> str | None:
    if is_integer(format):
        return None if isinstance(format.block, tuple) else "pack-quantized"
    is_fp8 = (format.element, format.scale) == ("e4m3", "f32")
    return "float-quantized" if is_fp8 else _PACKINGS.get(format)


@functools.cache
def arguments_of(format: Format, is_weight: bool = True, dynamic: bool | str = False) -> Arguments:
    kind = "float" if element_of(format).is_float else "int"
    arguments = {"type": kind, "num_bits": element_of(format).bits, "symmetric": True}
    if isinstance(format.block, tuple):
        arguments |= {"strategy": "block", "block_structure": list(format.block)}
    elif isinstance(format.block, int):
        strategy = "tensor_group" if format.scale == "e4m3" else "group"
        arguments |= {"strategy": strategy, "group_size": format.block}
    else:
        by_row = "channel" if is_weight else "token"
        arguments["strategy"] = by_row if format.block == "row" else "tensor"
    if format.scale in _SCALE_DTYPES:
        arguments["scale_dtype"] = _SCALE_DTYPES[format.scale]
    return arguments | {"dynamic": dynamic}


def describes(arguments: Arguments, format: Format, is_weight: bool = True) -> bool:
    """Whether `arguments` have the elements and the kind of blocks that `format` has."""
    own = arguments_of(format, is_weight)
    if is_weight and format == FORMATS["int8"] and arguments.get("strategy") == "tensor":
        own = {**own, "strategy": "tensor"}  # It was loaded with a copy of its scale for each row.
    return all(arguments.get(key, own[key]) == own[key] for key in own.keys() & _IDENTIFYING)


_IDENTIFYING = {"type", "num_bits", "strategy", "group_size"}
