"""`quantize_params`: finds the axis that each weight is contracted along, and packs it there."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from mxfp._dot.quantize import quantize
from mxfp._dot.recipes import Recipe
from mxfp._models import views
from mxfp._models.functions import is_module
from mxfp._models.matmuls import dimension_numbers, obstacle
from mxfp._models.modules import as_function, quantize_model
from mxfp._models.provenance import Equation, Matmul, Program, is_view, scan_counts
from mxfp._models.settings import Settings
from mxfp._models.tracing import named_leaves, trace
from mxfp._numerics.formats import FormatLike, Quantizer
from mxfp._numerics.qtensor import QTensor
from mxfp._pytrees import replaced


class _Source(NamedTuple):
    """The parameter that a value is a view of, and for each of its axes, the parameter's."""

    leaf: int
    axes: Mapping[int, int]


# For each parameter, the axes that each use contracts, innermost last; () for any other use.
_Uses = dict[int, list[tuple[int, ...]]]


def _arguments(eqn: Equation, index: int, sources: list[Any], count: int) -> list[Any]:
    """The sources of the `count` inputs of the `index`-th program that `eqn` calls."""
    name = eqn.primitive.name
    if name == "scan":
        split = sum(scan_counts(eqn))
        sliced = (
            s and s._replace(axes={i - 1: a for i, a in s.axes.items() if i})
            for s in sources[split:]
        )
        return [*sources[:split], *sliced]
    if name == "while" and index == 0:
        consts = eqn.params["cond_nconsts"]
        return sources[:consts] + sources[consts + eqn.params["body_nconsts"] :]
    return sources[len(sources) - count :] if count <= len(sources) else [None] * count


def _contracted_axes(found: Matmul | None, side: int, source: _Source) -> tuple[int, ...]:
    """The parameter's axes that a use contracts, if it is a matmul's weight there."""
    if found is None or obstacle(found) or side != found.weight_side:
        return ()
    axes = sorted(dimension_numbers(found)[0][side])
    if not axes or axes[-1] not in source.axes:
        return ()
    return tuple(source.axes[i] for i in axes if i in source.axes)


def _collect(program: Program, inputs: Sequence[_Source | None], uses: _Uses) -> list[Any]:
    """Adds the program's uses of its `inputs`, and returns the sources of its results."""
    known: dict[Any, Any] = dict(zip(program.jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [known.get(v) if isinstance(v, core.Var) else None for v in atoms]

    for index, eqn in enumerate(program.jaxpr.eqns):
        sources, found = read(eqn.invars), program.found.get(index)
        if isinstance(found, list):
            for i, inner in enumerate(found):
                results = _collect(
                    inner, _arguments(eqn, i, sources, len(inner.jaxpr.invars)), uses
                )
            if eqn.primitive.name in ("jit", "remat2", "closed_call"):
                known.update(zip(eqn.outvars, results, strict=True))
            continue
        if is_view(eqn) and (source := sources.pop(0)):
            moved = ((views.follow(eqn, axis), own) for axis, own in source.axes.items())
            view = source._replace(axes={axis: own for axis, own in moved if axis is not None})
            known.update(dict.fromkeys(eqn.outvars, view))
        for side, source in enumerate(sources):
            if source:
                uses[source.leaf].append(_contracted_axes(found, side, source))
    return read(program.jaxpr.outvars)


def _pack_leaf(x: jax.Array, quantizer: Quantizer, contracted: tuple[int, ...]) -> QTensor:
    q = quantize(x, quantizer.format, contracted[-1], quantizer.scale_rule)
    if q.tensor_scale is None:
        return q
    # Its copies are equal, and a dot must be able to see that.
    one = tuple(slice(1) if axis in contracted else slice(None) for axis in range(q.ndim))
    return dataclasses.replace(q, tensor_scale=q.tensor_scale[one])


def _pack(fn: Callable[[Any], Any], params: Any, settings: Settings) -> Any:
    program, paths, weights, _ = trace(fn, params, settings)
    uses: _Uses = collections.defaultdict(list)
    _collect(program, [_Source(i, {a: a for a in range(x.ndim)}) for i, x in weights.items()], uses)
    packed = {}
    for i, x in weights.items():
        recipe, matmuls = settings.recipe_for(paths[i])[0], [axes for axes in uses[i] if axes]
        has_one_use = len({axes[-1:] for axes in uses[i]}) == 1
        is_wanted = has_one_use or settings.has_patterns
        if recipe and matmuls and is_wanted and not isinstance(x, QTensor):
            assert recipe.forward[1] is not None
            packed[i] = _pack_leaf(x, recipe.forward[1], matmuls[0])
    done = [paths[i] for i, x in weights.items() if i in packed or isinstance(x, QTensor)]
    for pattern, recipe in settings.rules:
        if recipe and not any(pattern is None or pattern.fullmatch(path) for path in done):
            which = f"that matches {pattern.pattern!r} " if pattern else ""
            raise ValueError(
                f"No parameter {which}can be packed: it must feed a plain matmul, not "
                "quantized_dot, and without a pattern nothing else. See mxfp.report."
            )
    _, leaves, tree = named_leaves(params)
    return jax.tree.unflatten(tree, replaced(leaves, list(packed), list(packed.values())))


def _pack_nnx(fn: Callable[[Any], Any], model: Any, settings: Settings) -> Any:
    from flax import nnx

    from mxfp._models.nnx_state import WEIGHTS, Packed, modules, plain_class, set_class

    model = nnx.clone(model)
    for _, module in modules(model):
        set_class(module, plain_class(module))
    graphdef, state = nnx.split(model)
    weights, rest = nnx.split_state(state, WEIGHTS, ...)

    def call(weights: Any) -> None:
        fn(nnx.merge(graphdef, weights, rest, copy=True))

    def freeze(_: Any, variable: Any) -> Any:
        return Packed(q) if isinstance(q := variable.get_value(), QTensor) else variable

    return quantize_model(
        nnx.merge(graphdef, nnx.map_state(freeze, _pack(call, weights, settings)), rest), None
    )


def quantize_params(
    fn: Any,
    /,
    *args: Any,
    format: FormatLike | Quantizer | Mapping[str, Any] = "mxfp4",
    **kwargs: Any,
) -> Any:
    """The parameters, with each matmul's weight packed along the axis that it is contracted on.

    Run them with `quantize_fn(fn, recipe=None)`. A weight that is also used otherwise, such as
    a tied embedding, stays as it is unless a pattern matches it.

    Args:
      fn: a function `fn(params, ...)`, a Linen module, or an NNX module.
      *args, **kwargs: one call of `fn`, which is only traced: `params` or Linen's variables, and
        then example inputs. For an NNX module, only the inputs.
      format: a format, or `{regex: format or None}` as in `quantize_fn`.

    Returns:
      The tree of `params`. For an NNX module, a copy that is ready to call.

    >>> layer = lambda params, x: x @ params["w"] + params["b"]
    >>> params, x = {"w": jnp.ones((64, 2)), "b": jnp.ones(2)}, jnp.ones(64)
    >>> packed = mxfp.quantize_params(layer, params, x)
    >>> packed["w"], mxfp.quantize_fn(layer, recipe=None)(packed, x)
    (QTensor(mxfp4, float32[64,2], axis=-2), Array([65., 65.], dtype=float32))
    """

    def as_recipe(entry: Any) -> Recipe | None:
        return None if entry is None else Recipe((None, entry))

    rules = (
        {p: as_recipe(f) for p, f in format.items()}
        if isinstance(format, Mapping)
        else as_recipe(format)
    )
    settings = Settings.of(rules, "auto", None, None)
    fn, params, rest = as_function("quantize_params", fn, args)
    pack = _pack_nnx if is_module(params, "nnx") else _pack
    return pack(lambda params: fn(params, *rest, **kwargs), params, settings)
