"""Which entries of an equation's results are padding, given those of its operands.

What moves values moves their masks. An elementwise function of padding is padding. A sum is
padding if all its terms are, so a padded query stays padding although it attends to real keys.
Through a kernel, a mask follows the axes that keep their length.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp import _compat
from mxfp._jaxpr.equations import Equation, bind
from mxfp._models.analysis.axes import dimension_numbers
from mxfp._models.analysis.origins import HANDING_ON
from mxfp._models.analysis.provenance import CONVOLUTION, Matmul
from mxfp._models.values import Annotated, as_floats
from mxfp._ops.sharding import meshes

# For each primitive that moves values, how many of its operands hold them. The rest are indices.
_MOVERS: dict[str, int | None] = {"dynamic_slice": 1, "dynamic_update_slice": 2} | dict.fromkeys([
    "all_gather", "all_gather_invariant", "all_to_all", "broadcast_in_dim", "concatenate", "pad",
    "ppermute", "reshape", "rev", "slice", "split", "squeeze", "stack", "tile", "transpose",
    "unstack",
])  # fmt: skip
_REDUCTIONS = {
    "argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod",
    "reduce_sum",
}  # fmt: skip


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Masked(Annotated):
    """An array, and booleans of its shape and sharding that are False for padding."""

    value: Any
    real: jax.Array


def _like(real: Any, x: Any) -> jax.Array:
    """`real`, broadcast to `x` and spread over the devices as that is."""
    own, wanted = jax.typeof(real), jax.typeof(x)
    if summed := own.manual_axis_type.varying - wanted.manual_axis_type.varying:
        real = lax.pmax(real.astype(jnp.int32), tuple(summed)) > 0
    real = jnp.broadcast_to(real, wanted.shape)
    if (spec := meshes.spec_of(wanted)) != meshes.spec_of(real):
        real = jax.reshard(
            real, meshes.on(meshes.mesh_of((x, real)), meshes.as_partition_spec(spec))
        )
    return _compat.vary_like(real, x)


def masked(x: Any, real: Any = True) -> Any:
    """`x` with a mask, unless it has one, or is a reference or a key, which hold no tokens."""
    if isinstance(x, Masked | jax.Ref):
        return x
    x = as_floats(x)
    is_key = jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.extended)
    return x if is_key else Masked(x, _like(real, x))


def _real(x: Any) -> jax.Array:
    return masked(x).real


def real_rows(matmul: Matmul, x: Masked) -> jax.Array:
    """For the input of a dot, with a length of 1 along the contracted axes."""
    return x.real.any(dimension_numbers(matmul)[0][1 - matmul.weight_side], keepdims=True)


def _by_length(real: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Where no rule is known, each axis of a result continues the first one of its length."""
    if real.ndim == len(shape) and all(n in (1, m) for n, m in zip(real.shape, shape, strict=True)):
        return real
    unused, sources = list(range(real.ndim)), dict[int, int]()
    for axis, length in enumerate(shape):
        if fitting := [i for i in unused if real.shape[i] == length]:
            sources[axis] = unused.pop(unused.index(fitting[0]))
    kept = real.transpose(*sources.values(), *unused).any(range(len(sources), real.ndim))
    return jnp.expand_dims(kept, [axis for axis in range(len(shape)) if axis not in sources])


def _gathered(eqn: Equation, x: Any, indices: Any) -> jax.Array:
    real = jnp.expand_dims(_real(indices).any(-1), eqn.params["dimension_numbers"].offset_dims)
    if not isinstance(x, Masked):
        return real
    moved = eqn.primitive.bind(x.real, as_floats(indices), **eqn.params | {"fill_value": False})
    return moved & _like(real, moved)


def _scattered(eqn: Equation, x: Any, indices: Any, updates: Any) -> jax.Array:
    """The largest vote wins: 2 for a real update, 1 for padding, and 0 for none."""
    none, votes = jnp.zeros_like(_real(x), jnp.int8), 1 + _real(updates).astype(jnp.int8)
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    scatter = functools.partial(lax.scatter_max, dimension_numbers=numbers, mode=mode)
    return meshes.keeping_sharding(scatter, none, as_floats(indices), votes) != 1


def _multiplied(eqn: Equation, operands: Sequence[Any]) -> jax.Array:
    """Terms that are zero do not count, so a one-hot dispatch to experts moves the mask."""
    pairs = [(x.value, x.real) for x in map(masked, operands)]

    def has_terms(flags: Any) -> jax.Array:
        return (
            bind(eqn, [flags(jnp.not_equal(x, 0), real).astype(x.dtype) for x, real in pairs])[0]
            != 0
        )

    return has_terms(jnp.logical_and) | ~has_terms(lambda is_nonzero, real: is_nonzero | ~real)


def _projected(matmul: Matmul, x: Masked) -> jax.Array:
    """Each row of a weight's product is as real as its row of the input."""
    side, ndim = 1 - matmul.weight_side, matmul.eqn.outvars[0].aval.ndim
    contracted, batch = (tuple(axes[side]) for axes in dimension_numbers(matmul))
    free = [axis for axis in range(x.real.ndim) if axis not in (*batch, *contracted)]
    rows = real_rows(matmul, x).transpose(*batch, *free, *contracted)
    rows = rows.squeeze(tuple(range(-len(contracted), 0)))
    start = len(batch) if side else rows.ndim
    return jnp.expand_dims(rows, range(start, start + ndim - rows.ndim))


def masks_of(
    eqn: Equation, matmul: Matmul | None, operands: Sequence[Any], results: Sequence[Any]
) -> Sequence[Any]:
    """For each result, booleans that broadcast to it. Some operand is `Masked`."""
    name, params = eqn.primitive.name, eqn.params
    if name in _MOVERS:
        moved = operands[: _MOVERS[name]]
        return bind(eqn, [*map(_real, moved), *map(as_floats, operands[len(moved) :])])
    if name in HANDING_ON:
        return [x.real if isinstance(x, Masked) else True for x in operands]
    if name in _REDUCTIONS:
        return [_real(operands[0]).any(params["axes"])]
    if name == "gather":
        return [_gathered(eqn, *operands)]
    if name.startswith("scatter"):
        return [_scattered(eqn, *operands) & _real(operands[0])]
    if name == "sort":
        real = functools.reduce(jnp.logical_and, map(_real, operands))
        keys = map(lax.stop_gradient, map(as_floats, operands[: params["num_keys"]]))
        return [bind(eqn, [*keys, real])[-1]] * len(results)
    if name == "dot_general" and matmul and matmul.weight.sources:
        return [_projected(matmul, masked(operands[1 - matmul.weight_side]))]
    if name in ("dot_general", CONVOLUTION):
        return [_multiplied(eqn, operands)]
    # A kernel's results follow its first operand, as attention's follow the queries.
    masks = [x.real for x in operands if isinstance(x, Masked)][: 1 if matmul else None]
    return [
        functools.reduce(jnp.logical_and, (_like(_by_length(real, y.shape), y) for real in masks))
        for y in results
    ]
