"""`quantize_model`: a copy of a Flax model, whose class has `quantize_fn` around its methods."""

import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import jax

from mxfp._models.functions import is_module, wrap
from mxfp._models.settings import Rules, Settings
from mxfp._models.tracing import named_leaves
from mxfp._routing.devices import DeviceLike

Model = TypeVar("Model")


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


def _subclass(cls: type, methods: dict[str, Any], **options: Any) -> type:
    from mxfp._models.nnx_state import PLAIN_CLASS

    namespace = methods | {PLAIN_CLASS: cls, "__module__": cls.__module__}
    return types.new_class(cls.__name__, (cls,), options, lambda body: body.update(namespace))


def _computes(name: str, member: Any) -> bool:
    """Whether a method may multiply, unlike `train`, `append` and the rest of Flax's own."""
    if (
        not callable(member)
        or isinstance(member, type | staticmethod)
        or not hasattr(member, "__get__")
    ):
        return False
    is_users = not name.startswith("__") and not member.__module__.startswith("flax.")
    return is_users or name in ("__call__", "attend")


def _nnx_class(cls: type, settings: Settings) -> type:
    members = inspect.getmembers_static(cls)
    methods = {name: wrap(member, settings) for name, member in members if _computes(name, member)}
    return (
        _subclass(cls, methods, pytree=getattr(cls, "_pytree__is_pytree", True)) if methods else cls
    )


# Equal wrappers share their classes, and so their compiled programs.
_shared_nnx_class = functools.cache(_nnx_class)


def _quantize_nnx(model: Any, settings: Settings) -> Any:
    from flax import nnx

    from mxfp._models.nnx_state import WEIGHTS, modules, plain_class, set_class

    settings.check_patterns(named_leaves(nnx.state(model, WEIGHTS))[0])
    model, classes = nnx.clone(model), dict[tuple[type, str], type]()
    for path, module in modules(model):
        prefix = "".join(f"{part}/" for part in path) if settings.has_patterns else ""
        if (kind := (plain_class(module), prefix)) not in classes:
            make = _shared_nnx_class if settings.key is None else _nnx_class
            classes[kind] = make(kind[0], dataclasses.replace(settings, prefix=prefix))
        set_class(module, classes[kind])
    return model


def _quantize_linen(model: Any, settings: Settings) -> Any:
    from mxfp._models.nnx_state import plain_class, set_class

    def recast(module: Any, cls: type) -> Any:
        module = copy.copy(module)
        set_class(module, cls)
        return module

    def apply(self: Any, variables: Any, *args: Any, **kwargs: Any) -> Any:
        def apply_params(params: Any) -> Any:
            merged = {**variables, "params": params} if "params" in variables else variables
            return recast(self, plain_class(self)).apply(merged, *args, **kwargs)

        return wrap(apply_params, settings)(variables.get("params", {}))

    def init_with_output(self: Any, *args: Any, **kwargs: Any) -> Any:
        return recast(self, plain_class(self)).init_with_output(*args, **kwargs)

    def refuse_binding(self: Any) -> NoReturn:
        raise TypeError(
            f"A quantized {type(self).__name__} runs only through apply, not bound or inside "
            "another module. Wrap the outermost module, with rules for the parts to quantize."
        )

    cls = _subclass(plain_class(model), {})
    # Set afterwards, so that Linen does not take these for the module's own methods.
    for name, method in {
        "apply": apply,
        "init_with_output": init_with_output,
        "setup": refuse_binding,
    }.items():
        setattr(cls, name, method)
    return recast(model, cls)


def quantize_model(
    model: Model,
    recipe: Rules = "mxfp8",
    *,
    backend: str = "auto",
    device: DeviceLike | None = None,
    key: jax.Array | None = None,
) -> Model:
    """A copy of a Flax NNX or Linen model whose parameters' matmuls are quantized.

    It has the same parameter tree and the same calls, and the original is untouched. The
    other arguments are as in `quantize_fn`.

    >>> from flax import nnx
    >>> model = mxfp.quantize_model(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), "fp8")
    >>> model(jnp.ones((2, 64))).shape
    (2, 8)
    """
    settings = Settings.of(recipe, backend, device, key)
    if is_module(model, "nnx"):
        return _quantize_nnx(model, settings)
    if is_module(model, "linen"):
        return _quantize_linen(model, settings)
    raise TypeError(
        f"model is a {type(model).__name__}, not a Flax NNX or Linen module. "
        "For any function of a parameter pytree, use mxfp.quantize_fn."
    )
