"""Where a value of a jaxpr comes from: which parameters, and which layers of a stack."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from mxfp._jaxpr.equations import Equation, name_of
from mxfp._jaxpr.tags import TAG
from mxfp._numerics.formats import is_wide_float

# These move or cast the values of their first operand, and compute nothing.
_VIEWS = {
    "all_gather", "all_gather_invariant", "all_gather_reduced", "broadcast_in_dim",
    "convert_element_type", "copy", "dynamic_slice", "get", "layout_constraint", "name", "pad",
    "ppermute", "pvary", "reduce_precision", "reshape", "reshard", "rev", "sharding_constraint",
    "slice", "split", "squeeze", "stop_gradient", "tile", "transpose", "unstack", TAG,
}  # fmt: skip
# These hand each of their operands on, as the result in its place.
HANDING_ON = {"device_put", "optimization_barrier"}


class Source(NamedTuple):
    """A parameter, or a part of it along its leading axes. Lengths count values.

    Attributes:
      offset: where that part starts, or None if that is not known while tracing.
      layer_size: the length of one layer, once a scan or an index has picked one.
      strides: for each scan that slices the parameter, its depth and how far a step moves.
    """

    path: str
    offset: int | None = 0
    layer_size: int | None = None
    strides: tuple[tuple[int, int], ...] = ()

    def layers(self, steps: Sequence[range]) -> np.ndarray | None:
        """Its layer at these steps of the enclosing scans, with an axis for each scan."""
        if self.offset is None or not self.layer_size:
            return None
        return np.zeros((1,) * len(steps), int) + self.layer(np.ix_(*steps))

    def layer(self, counters: Sequence[Any]) -> Any:
        """Its layer, given each scan's step. Dividing first keeps traced steps within 32 bits."""
        assert self.offset is not None
        assert self.layer_size
        unit = math.gcd(self.layer_size, *(stride for _, stride in self.strides))
        start = sum(counters[i] * (stride // unit) for i, stride in self.strides)
        return (self.offset // unit + start) // (self.layer_size // unit)


@dataclasses.dataclass(frozen=True)
class Origin:
    """What is known of a value. Of the model's inputs, nothing is.

    Attributes:
      sources: the parameters that it comes from. A concatenation has several.
      kind: a "view" only moves or casts them, and a "computed" value is an elementwise function
        of them. A "hidden" value comes from a layer's output, and so is no weight, whatever bias
        is added to it. An "iota" counts along an axis, and a "one_hot" is compared with one.
      is_vector: it is a vector, such as a bias, that was broadcast.
      mantissa_bits: the fewest that a view has been cast to.
      is_packed: the parameter is a QTensor.
      is_scaled: the view has been multiplied by a scalar too.
      is_picked: the view is some columns that an index has picked, as it may pick tokens'.
    """

    sources: tuple[Source, ...] = ()
    kind: Literal["view", "computed", "hidden", "iota", "one_hot"] | None = None
    is_vector: bool = False
    mantissa_bits: int | None = None
    is_packed: bool = False
    is_scaled: bool = False
    is_picked: bool = False

    @classmethod
    def of(cls, path: str, is_packed: bool) -> "Origin":
        return cls((Source(path),), "view", is_packed=is_packed)

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source.path for source in self.sources))

    def map(self, fn: Callable[[Source], Source]) -> "Origin":
        return dataclasses.replace(self, sources=tuple(map(fn, self.sources)))

    def without_layers(self) -> "Origin":
        return dataclasses.replace(self, sources=tuple(Source(path, None) for path in self.paths))

    def unnamed(self) -> "Origin":
        """All that is known of it, but for which parameters it comes from."""
        return dataclasses.replace(self, sources=(Source(""),) * bool(self.sources))

    def scanned(self, depth: int, shape: Sequence[int]) -> "Origin":
        """One step's slice of a value of `shape`."""
        size = math.prod(shape[1:])
        return self.map(lambda s: s._replace(layer_size=size, strides=(*s.strides, (depth, size))))

    def restacked(self, depth: int) -> "Origin":
        """The stack of every step's value."""

        def restack(source: Source) -> Source:
            strides = tuple(pair for pair in source.strides if pair[0] < depth)
            return source._replace(layer_size=strides[-1][1] if strides else None, strides=strides)

        return self.map(restack)


ACTIVATION, HIDDEN = Origin(), Origin(kind="hidden")


def is_matrix(shape: Sequence[int]) -> bool:
    return sum(n > 1 for n in shape) > 1


def is_view(eqn: Equation) -> bool:
    """Gathering matrices picks experts. Gathering rows embeds tokens, and makes an activation."""
    name = name_of(eqn)
    return name in _VIEWS or (name == "gather" and is_matrix(eqn.params["slice_sizes"]))


def _picks_columns(eqn: Equation) -> bool:
    """As `head[:, ids]` does, to score only some of the words."""
    if eqn.primitive.name != "gather" or len(shape := eqn.invars[0].aval.shape) != 2:
        return False
    return is_matrix(shape) and tuple(eqn.params["slice_sizes"]) == (shape[0], 1)


def scaled_side(eqn: Equation) -> int | None:
    """Which operand is a float matrix that the equation only multiplies or divides by a scalar."""
    for side in {"mul": (0, 1), "div": (0,)}.get(eqn.primitive.name, ()):
        matrix, scalar = eqn.invars[side].aval, eqn.invars[1 - side].aval
        if scalar.size == 1 and is_matrix(matrix.shape) and is_wide_float(matrix.dtype):
            return side if eqn.outvars[0].aval.dtype == matrix.dtype else None
    return None


def keeps_factor(eqn: Equation) -> bool:
    """Whether it is a view that a multiplication by a scalar can as well follow."""
    if not (is_view(eqn) or _picks_columns(eqn)) or name_of(eqn) in ("pad", "reduce_precision"):
        return False
    return all(is_wide_float(v.aval.dtype) for v in eqn.outvars)


def either(first: Origin, second: Origin) -> Origin:
    """The origin of a value that may be either."""
    if first.mantissa_bits != second.mantissa_bits:
        first, second = (dataclasses.replace(o, mantissa_bits=None) for o in (first, second))
    if first.is_scaled != second.is_scaled:
        first, second = (dataclasses.replace(o, is_scaled=True) for o in (first, second))
    if first == second:
        return first
    is_same = first.without_layers() == second.without_layers()
    return first.without_layers() if is_same else ACTIVATION


def joined(origins: Sequence[Origin], kind: Literal["view", "computed"]) -> Origin:
    sources = tuple(dict.fromkeys(source for origin in origins for source in origin.sources))
    return Origin(sources, kind) if sources else ACTIVATION


def slice_starts(eqn: Equation, axis: int) -> Sequence[int] | None:
    """Where each result of a view starts along `axis`, or None if it is no constant run."""
    name, params, length = eqn.primitive.name, eqn.params, eqn.invars[0].aval.shape[axis]
    match name:
        case "slice":
            is_run = not params["strides"] or params["strides"][axis] == 1
            return [params["start_indices"][axis]] if is_run else None
        case "dynamic_slice" | "gather" if params["slice_sizes"][axis] < length:
            start = eqn.invars[1 + axis] if name == "dynamic_slice" else None
            if not isinstance(start, core.Literal):
                return None
            return [min(max(int(start.val), 0), length - params["slice_sizes"][axis])]
        case "split" if params["axis"] == axis:
            return np.cumsum([0, *params["sizes"][:-1]]).tolist()
        case "unstack" if params["axis"] == axis:
            return range(length)
        case "rev" if axis in params["dimensions"]:
            return None
    return [0] * len(eqn.outvars)


def _cast(origin: Origin, old: np.dtype, new: np.dtype) -> Origin:
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in (old, new)):
        return origin
    bits = jnp.finfo(new).nmant
    is_cut = bits < (origin.mantissa_bits or jnp.finfo(old).nmant)
    return dataclasses.replace(origin, mantissa_bits=bits) if is_cut else origin


def _viewed(eqn: Equation, origin: Origin) -> list[Origin]:
    name, shape = eqn.primitive.name, eqn.invars[0].aval.shape
    if origin.is_scaled and name != "pad" and not keeps_factor(eqn):  # The model rounds it itself.
        return [joined([origin.without_layers()], "computed")] * len(eqn.outvars)
    if name == "broadcast_in_dim" and origin.sources and not is_matrix(shape):
        origin = dataclasses.replace(origin, is_vector=True)
    if name == "convert_element_type" and origin.kind == "view":
        origin = _cast(origin, eqn.invars[0].aval.dtype, eqn.params["new_dtype"])
    if len(shape) < 3 or not origin.sources:
        return [origin] * len(eqn.outvars)
    if (starts := slice_starts(eqn, 0)) is None:
        return [origin.without_layers()] * len(eqn.outvars)
    size = math.prod(shape[1:])

    def part(start: int, result: Any) -> Origin:
        is_cut = name in ("slice", "dynamic_slice", "split") and result.shape[0] == 1 < shape[0]
        is_layer = is_cut or (name == "unstack" and eqn.params["axis"] == 0)
        return origin.map(
            lambda s: s._replace(
                offset=None if s.offset is None else s.offset + start * size,
                layer_size=size if is_layer else s.layer_size,
            )
        )

    return [part(start, v.aval) for start, v in zip(starts, eqn.outvars, strict=True)]


def _computed(eqn: Equation, inputs: Sequence[Origin]) -> Origin:
    name, kinds = eqn.primitive.name, {origin.kind for origin in inputs}
    if name == "iota":
        return Origin(kind="iota")
    if name == "eq" and "iota" in kinds:
        return Origin(kind="one_hot")
    if name in ("concatenate", "stack") and kinds == {"view"}:
        return joined(inputs, "view")
    if name == "select_n" and inputs[1].kind == "view" and len(set(inputs[1:])) == 1:
        return inputs[1]  # `vmap` of `cond` selects between a weight and its `stop_gradient`.
    if name == "quantize":  # So that the report can name the weight of a `quantized_dot`.
        return joined(inputs[:1], "computed")
    if name == "gather" or "hidden" in kinds:
        return HIDDEN
    result = eqn.outvars[0].aval
    shape = getattr(result, "shape", ())
    if not is_matrix(shape) or not jnp.issubdtype(result.dtype, jnp.floating):
        return ACTIVATION
    weights = [
        origin.without_layers()
        for v, origin in zip(eqn.invars, inputs, strict=True)
        if origin.sources and not origin.is_vector
        if name == "concatenate" or v.aval.shape == shape
    ]
    return joined(weights, "computed")


def results_of(eqn: Equation, inputs: Sequence[Origin]) -> list[Origin]:
    """The origins of the results of an equation that calls no jaxpr."""
    if is_view(eqn):
        return _viewed(eqn, inputs[0])
    if eqn.primitive.name in HANDING_ON:
        return list(inputs)
    if (side := scaled_side(eqn)) is not None and inputs[side].kind == "view":
        return [dataclasses.replace(inputs[side], is_scaled=True)]
    if _picks_columns(eqn) and inputs[0].kind == "view":
        return [dataclasses.replace(inputs[0].without_layers(), is_picked=True)]
    return [_computed(eqn, inputs)] * len(eqn.outvars) if eqn.outvars else []
