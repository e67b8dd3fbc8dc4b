"""`quantize_params`: packs each weight as its matmuls read it."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._dot.recipes import RECIPES, Recipe
from mxfp._models.flax.classes import plain_class, set_class
from mxfp._models.flax.modules import as_function, wrap_nnx
from mxfp._models.functions import is_module
from mxfp._models.packing.packable import Choice, Request, choose_packing
from mxfp._models.packing.rounding import amax_of, round_parameter
from mxfp._models.padding.masks import Masks
from mxfp._models.settings import Settings
from mxfp._models.tracing import FlatFunction, named_leaves
from mxfp._numerics.formats import FORMATS, FormatLike, Quantizer
from mxfp._numerics.qtensor import QTensor
from mxfp._numerics.shardings import leaf_shardings
from mxfp._pytrees import KeyOrder, replaced, trace_abstractly

Formats: TypeAlias = (
    FormatLike | Quantizer | Recipe | Callable[[str, tuple[int, ...]], Any] | Mapping[str, Any]
)
# e4m3's normal scales span 2^14.8. A weight so far below its set still has 2^6.8 for its blocks.
_WIDEST_RATIO = 2.0**8


class Inputs(NamedTuple):
    """The arguments of one call, but for the parameters.

    Attributes:
      masks: for each of `args`, where it has padding, or None.
      state: the variables of an NNX model that are no weights.
    """

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    masks: Masks = ()
    state: Any = None


class Job(NamedTuple):
    """A model, and the leaves of its `params` that are to be packed.

    Attributes:
      flatten: `flatten(params, inputs[i])` is the model, as a function of those leaves.
      sets: those leaves, divided by the input that they read.
      rebuild: makes what the user passed from a tree like `params`.
    """

    flatten: Callable[[Any, Any], FlatFunction]
    params: Any
    inputs: Sequence[Inputs]
    choices: Mapping[int, Choice]
    sets: Sequence[Sequence[int]]
    rebuild: Callable[[Any], Any] = lambda params: params

    def result(self, packed: Mapping[int, QTensor]) -> Any:
        _, leaves, tree = named_leaves(self.params)
        leaves = replaced(leaves, list(packed), list(packed.values()))
        return self.rebuild(KeyOrder.of(self.params).restore(jax.tree.unflatten(tree, leaves)))


def placed_as(x: Any, q: QTensor) -> QTensor:
    """`q`, sharded as `x` is."""
    leaf = jax.tree.leaves(x)[0]
    if isinstance(leaf, jax.core.Tracer) or not isinstance(
        sharding := getattr(leaf, "sharding", None), jax.NamedSharding
    ):
        return q
    shardings = leaf_shardings(q, sharding)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.tree.map(lambda leaf, to: leaf.update(sharding=to), q, shardings)
    return jax.device_put(q, shardings)


def _is_abstract(x: Any) -> bool:
    return isinstance(jax.tree.leaves(x)[0], jax.ShapeDtypeStruct)


def dereferenced(x: Any) -> Any:
    return x[...] if isinstance(x, jax.Ref) else x


def shared_amaxes(job: Job) -> dict[int, jax.Array]:
    """What the tensor scales must cover, for the NVFP4 weights of a set to have the same ones.

    Stacks share layer by layer, and expert by expert.
    """
    leaves, groups = named_leaves(job.params)[1], collections.defaultdict(list)
    for number, members in enumerate(job.sets):
        for i in members:
            (quantizer, layout, is_exact), x = job.choices[i], leaves[i]
            if quantizer.format.scale == "e4m3" and not is_exact and not _is_abstract(x):
                groups[number, quantizer.format, *(x.shape[a] for a in layout.stacked)].append(i)
    shared = {}
    for group in (group for group in groups.values() if len(group) > 1):
        own = [amax_of(dereferenced(leaves[i]), job.choices[i].layout) for i in group]
        largest = functools.reduce(jnp.maximum, own)
        for i, amax in zip(group, own, strict=True):
            shared[i] = jnp.where((amax > 0) & (amax < largest / _WIDEST_RATIO), amax, largest)
    return shared


def pack_leaf(x: Any, choice: Choice, amax: jax.Array | None) -> QTensor:
    """`x` packed, and placed as it was. A ShapeDtypeStruct gives a QTensor of them."""
    x = dereferenced(x)
    pack: Any = round_parameter.eval_shape if _is_abstract(x) else round_parameter
    return placed_as(x, pack(x, choice.quantizer, choice.layout, amax))


def _with_jax_activations(inputs: Inputs) -> Inputs:
    """Each use of a NumPy array may be a constant of its own, which would hide who shares it."""

    def is_activation(x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.floating)

    arrays = {id(x): jnp.asarray(x) for x in jax.tree.leaves(inputs) if is_activation(x)}
    return KeyOrder.of(inputs).restore(jax.tree.map(lambda x: arrays.get(id(x), x), inputs))


def _plan(fn: Callable[..., Any], params: Any, inputs: Sequence[Any], request: Request) -> Job:
    found, order = list[Any](), KeyOrder.of(params)

    def flatten(params: Any, inputs: Any) -> FlatFunction:
        return FlatFunction(
            lambda traced: (fn(order.restore(traced), inputs), None), params, request.settings
        )

    def choose(params: Any, inputs: Any) -> None:
        found.extend(choose_packing(flatten(params, inputs), request))

    trace_abstractly(choose, params, _with_jax_activations(inputs[0]))
    return Job(flatten, params, inputs, *found)


def _plan_nnx(fn: Callable[..., Any], model: Any, inputs: Sequence[Any], request: Request) -> Job:
    """The packed model will be wrapped in those of the rules that are Recipes."""
    from flax import nnx

    from mxfp._models.flax import nnx_graph

    nnx_graph.check_variables(model)
    orders = nnx_graph.key_orders(model)
    model, settings = nnx.clone(model), nnx_graph.with_aliases(request.settings, model)
    for _, module in nnx_graph.modules(model):
        set_class(module, plain_class(module))
    graphdef, state = nnx.split(model)
    weights, rest = nnx.split_state(state, nnx_graph.WEIGHTS, ...)

    request = request._replace(settings=settings).for_weights(weights)
    wrapper = request.exact if request.has_exact_rules else Settings.of(None)

    def as_param(_: Any, variable: Any) -> Any:  # Filters must find a weight that is packed.
        if not isinstance(variable, nnx_graph.Packed):
            return variable
        return nnx.Param.from_metadata(variable.get_raw_value(), variable.get_metadata())

    def call(weights: Any, inputs: Inputs) -> Any:
        model = nnx.merge(graphdef, nnx.map_state(as_param, weights), inputs.state, copy=True)
        return fn(nnx_graph.with_key_orders(model, orders), inputs)

    def freeze(_: Any, variable: Any) -> Any:
        if not isinstance(q := variable.get_raw_value(), QTensor):
            return variable
        return nnx_graph.Packed.from_metadata(q, variable.get_metadata())

    def rebuild(weights: Any) -> Any:
        model = nnx.merge(graphdef, nnx.map_state(freeze, weights), rest)
        return wrap_nnx(nnx_graph.with_key_orders(model, orders), wrapper)

    others = [each._replace(state=rest) for each in inputs]
    return _plan(call, weights, others, request)._replace(rebuild=rebuild)


def as_weight_recipe(entry: FormatLike | Quantizer | Recipe | None) -> Recipe | None:
    """A format stands for the recipe that rounds only the weight.

    A name that only a recipe has stands for the way in which that recipe rounds its weight.
    """
    if isinstance(entry, str) and entry in RECIPES.keys() - FORMATS.keys():
        entry = RECIPES[entry].forward[1]
    return entry if isinstance(entry, Recipe | None) else Recipe((None, entry))


def _if_recipe(entry: Any) -> Recipe | None:
    return entry if isinstance(entry, Recipe) else None


def plan_packing(
    fn: Callable[..., Any], params: Any, calls: Sequence[Inputs], format: Formats
) -> Job:
    request = Request(
        Settings.of(format, convert=as_weight_recipe),
        Settings.of(format, convert=_if_recipe),
    )

    def call(params: Any, inputs: Inputs) -> Any:
        return fn(params, *inputs.args, **inputs.kwargs)

    if is_module(params, "nnx"):
        return _plan_nnx(call, params, calls, request)
    return _plan(call, params, calls, request.for_weights(params))


def quantize_params(
    fn: Any,
    /,
    *args: Any,
    format: Formats = "mxfp4",
    **kwargs: Any,
) -> Any:
    """The parameters, with each matmul's weight packed along the axis that it is contracted on.

    Run them with `quantize_fn(fn, recipe=None)`, or with the `Recipe` that packed them. A weight
    that is also used otherwise, such as a tied embedding, stays as it is unless a pattern matches
    it. A router, a LoRA adapter and an embedding that is only looked up need a pattern that
    names them, unlike `.*`. NVFP4 weights that read one input, as q, k and v do, get one tensor
    scale, so that other programs can fuse them.

    A weight is packed as its matmul reads it: after the model's casts, over all the contracted
    axes, and with a tensor scale for each layer or expert, unless an `einsum` sums over those. It
    shares no tensor scale if a Recipe packs it, or if its largest value is over 256 times below the
    others'. One that is packed in another format is decoded and packed again. One that your code
    passes to `quantized_dot` is not found. An NNX Variable keeps its metadata.

    A Recipe cannot pack a weight that is rounded in two ways or stochastically, sliced across its
    blocks, concatenated with another, or a stack of several formats.

    Args:
      fn: a function `fn(params, ...)`, a Linen module, or an NNX module.
      *args, **kwargs: one call of `fn`, which is only traced: `params` or Linen's variables, and
        then example inputs. For an NNX module, only the inputs. Arrays may be
        `jax.ShapeDtypeStruct`s.
      format: a format, a `Recipe`, or rules that give either or None, as in `quantize_fn`: a
        function of a weight's path and shape, or a dict of patterns. A Recipe packs exactly the
        values that its forward pass rounds to. A weight for which it cannot stays floats, with
        a warning.

    Returns:
      The tree of `params`. For an NNX module, a copy that is ready to call.

    >>> layer = lambda params, x: x @ params["w"] + params["b"]
    >>> params, x = {"w": jnp.ones((64, 2)), "b": jnp.ones(2)}, jnp.ones(64)
    >>> packed = mxfp.quantize_params(layer, params, x)
    >>> packed["w"], mxfp.quantize_fn(layer, recipe=None)(packed, x)
    (QTensor(mxfp4, float32[64,2], axis=-2), Array([65., 65.], dtype=float32))
    """
    fn, params, rest = as_function("quantize_params", fn, args)
    job = plan_packing(fn, params, [Inputs(rest, kwargs)], format)
    leaves, amaxes = named_leaves(job.params)[1], shared_amaxes(job)
    return job.result({i: pack_leaf(leaves[i], c, amaxes.get(i)) for i, c in job.choices.items()})
