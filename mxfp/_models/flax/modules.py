"""`quantize_model`: a copy of a Flax model, whose class has `quantize_fn` around its methods."""

import copy
import dataclasses
import dis
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import jax

from mxfp._models.flax.classes import (
    Wrapping,
    key_of,
    move_key,
    plain_class,
    set_class,
    subclass,
    wrapped_class,
    wrapping_of,
)
from mxfp._models.functions import is_module, wrap
from mxfp._models.settings import Rules, Settings
from mxfp._models.tracing import shapes_of
from mxfp._ops.routing.devices import DeviceLike

Model = TypeVar("Model")
# `nnx.Dict` and `nnx.List` inherit methods such as `items`.
_LIBRARIES = ("flax.", "collections.abc")


def as_function(
    caller: str, fn: Any, args: Sequence[Any]
) -> tuple[Callable[..., Any], Any, Sequence[Any]]:
    """A call of a function or a module as `fn(params, *rest)`. In NNX, the module is `params`."""
    if is_module(fn, "nnx"):
        return lambda model, /, *args, **kwargs: model(*args, **kwargs), fn, args
    fn = fn.apply if is_module(fn, "linen") else fn
    if not callable(fn) or not args:
        raise TypeError(
            f"{caller} got a {type(fn).__name__} and {len(args)} arguments, but needs a call. "
            "Pass a function or a Flax module, and then its arguments, parameters first."
        )
    return fn, args[0], args[1:]


def _getter(member: Any) -> Any:
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else None


def _may_multiply(getter: Any) -> bool:
    """Most properties only look something up, and need not pay for a trace of the whole module."""
    return not inspect.isfunction(getter) or any(
        step.opname.startswith("CALL") or (step.opname == "BINARY_OP" and "@" in step.argrepr)
        for step in dis.get_instructions(getter)
    )


def _computes(name: str, member: Any) -> bool:
    """Whether a method or a property may multiply, unlike `train` and the rest of Flax's own."""
    if (getter := _getter(member)) is not None:
        return _computes(name, getter) and _may_multiply(getter)
    if (
        not callable(member)
        or isinstance(member, type | staticmethod | classmethod)
        or not hasattr(member, "__get__")
        or inspect.isgeneratorfunction(member)  # It would run after its trace had ended.
    ):
        return False
    is_users = not name.startswith("__") and not member.__module__.startswith(_LIBRARIES)
    return is_users or name in ("__call__", "attend")


@functools.lru_cache(256)
def _computing_members(cls: type) -> dict[str, Any]:
    return {name: x for name, x in inspect.getmembers_static(cls) if _computes(name, x)}


def _wrap_member(member: Any, settings: Settings) -> Any:
    wrapped = wrap(_getter(member) or member, settings, key_of)
    if isinstance(member, functools.cached_property):
        return functools.cached_property(wrapped)
    return member.getter(wrapped) if isinstance(member, property) else wrapped


def _nnx_class(cls: type, settings: Settings) -> type:
    members = {name: _wrap_member(x, settings) for name, x in _computing_members(cls).items()}
    is_pytree = getattr(cls, "_pytree__is_pytree", True)
    return subclass(Wrapping(_nnx_class, cls, settings), members, pytree=is_pytree)


def _prefix(path: Sequence[Any]) -> str:
    return "".join(f"{part}/" for part in path)


def wrap_nnx(model: Any, settings: Settings) -> Any:
    from flax import nnx

    from mxfp._models.flax import nnx_graph

    nnx_graph.check_variables(model)
    weights = nnx.state(model, nnx_graph.WEIGHTS)
    settings = nnx_graph.with_aliases(settings, model).for_weights(weights)
    settings.check_patterns(shapes_of(weights))
    model = nnx_graph.clone(model)
    for path, module in nnx_graph.modules(model):
        if _computing_members(plain := plain_class(module)):
            own = dataclasses.replace(settings, prefix=_prefix(path) * settings.needs_paths)
            set_class(module, wrapped_class(_nnx_class, plain, move_key(own, module)))
    return model


def with_full_paths(model: Any) -> Any:
    """A copy of an NNX model whose parts know their paths, which only patterns need otherwise."""
    from mxfp._models.flax import nnx_graph

    model = nnx_graph.clone(model)
    for path, module in nnx_graph.modules(model):
        if (wrapping := wrapping_of(type(module))) and not wrapping.settings.needs_paths:
            settings = dataclasses.replace(wrapping.settings, prefix=_prefix(path))
            set_class(module, wrapped_class(_nnx_class, wrapping.plain, settings))
    return model


def _recast(module: Any, cls: type) -> Any:
    module = copy.copy(module)
    set_class(module, cls)
    return module


@functools.lru_cache(256)
def _unwrapped_subclass(cls: type, plain: type) -> type:
    """For a class that was derived from a wrapped one, as qwix derives its own."""
    unwrapped = type(cls.__name__, (cls,), {})
    for name in ("apply", "init_with_output", "setup"):
        if getattr(cls, name).__module__ == __name__:
            setattr(unwrapped, name, getattr(plain, name))
    return unwrapped


def _linen_class(plain: type, settings: Settings) -> type:
    def unwrapped(self: Any) -> Any:
        cls: Any = type(self)
        return _recast(self, plain if wrapping_of(cls) else _unwrapped_subclass(cls, plain))

    def apply(self: Any, variables: Any, *args: Any, **kwargs: Any) -> Any:
        def apply_params(params: Any, /, *args: Any, **kwargs: Any) -> Any:
            merged = {**variables, "params": params} if "params" in variables else variables
            return unwrapped(self).apply(merged, *args, **kwargs)

        return wrap(apply_params, settings)(variables.get("params", {}), *args, **kwargs)

    def init_with_output(self: Any, *args: Any, **kwargs: Any) -> Any:
        return unwrapped(self).init_with_output(*args, **kwargs)

    def refuse_binding(self: Any) -> NoReturn:
        raise TypeError(
            f"A quantized {type(self).__name__} runs only through apply, not bound or inside "
            "another module. Wrap the outermost module, with rules for the parts to quantize."
        )

    cls = subclass(Wrapping(_linen_class, plain, settings), {})
    # Set afterwards, so that Linen does not take these for the module's own methods.
    for name, method in {
        "apply": apply,
        "init_with_output": init_with_output,
        "setup": refuse_binding,
    }.items():
        setattr(cls, name, method)
    return cls


def quantize_model(
    model: Model,
    recipe: Rules = "mxfp8",
    *,
    backend: str = "auto",
    device: DeviceLike | None = None,
    key: jax.Array | None = None,
) -> Model:
    """A copy of a Flax NNX or Linen model whose parameters' matmuls are quantized.

    It has the same parameter tree and the same calls, and the original is untouched. Wrapping it
    again replaces the recipe. The other arguments are as in `quantize_fn`.

    It keeps its methods, properties and attributes, and pickles if the plain model does. A
    generator method is not wrapped, though what it calls is. A tied NNX weight follows the first
    rule that matches any of its paths. An NNX weight with `ref=True`, a Variable with `hijax=True`,
    and a wrapped Linen model inside another are errors.

    >>> from flax import nnx
    >>> model = mxfp.quantize_model(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), "fp8")
    >>> model(jnp.ones((2, 64))).shape
    (2, 8)
    """
    settings = Settings.of(recipe, backend, device, key)
    if is_module(model, "nnx"):
        return wrap_nnx(model, settings)
    if is_module(model, "linen"):
        return _recast(model, wrapped_class(_linen_class, plain_class(model), settings))
    raise TypeError(
        f"model is a {type(model).__name__}, not a Flax NNX or Linen module. "
        "For any function of a parameter pytree, use mxfp.quantize_fn."
    )
