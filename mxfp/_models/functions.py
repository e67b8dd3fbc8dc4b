"""`quantize_fn`."""

import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from mxfp._models.arguments import Arguments
from mxfp._models.settings import Rules, Settings
from mxfp._models.tracing import call_quantized
from mxfp._ops.routing.devices import DeviceLike
from mxfp._pytrees import KeyOrder

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# An attribute would not do: `functools.wraps` copies it to whatever decorates a wrapper.
_wrappers = weakref.WeakSet[Callable[..., Any]]()


def is_module(x: Any, api: str) -> bool:
    """Whether `x` is a module of "nnx" or "linen". This imports neither."""
    return isinstance(x, getattr(sys.modules.get(f"flax.{api}"), "Module", ()))


def _call(fn: Callable[..., Any], params: Any, given: Arguments, settings: Settings) -> Any:
    order = None if is_module(params, "nnx") else KeyOrder.of(params)

    def call(traced: Any, copies: Sequence[Any] = ()) -> list[Any]:
        return given.call(fn, order.restore(traced) if order else traced, copies)

    if given.nnx_objects or is_module(params, "nnx"):
        from mxfp._models.flax.nnx_state import call_stateful

        return call_stateful(call, params, given.nnx_objects, settings)
    settings = settings.for_weights(params)
    return call_quantized(lambda traced: (call(traced), None), params, settings)[0]


def wrap(
    fn: Callable[..., Any], settings: Settings, key_of: Callable[[Any], Any] = lambda params: None
) -> Callable[..., Any]:
    """If `key_of` finds a key for the parameters, it replaces that of the settings."""

    @functools.wraps(fn, updated=())
    def quantized(*args: Any, **kwargs: Any) -> Any:
        if not args:
            bound = inspect.signature(fn).bind(**kwargs)
            args, kwargs = bound.args, bound.kwargs
        if not args:
            raise TypeError("A function from quantize_fn takes its parameters first, but got none.")
        given, key = Arguments(args[1:], kwargs), key_of(args[0])
        keyed = settings if key is None else dataclasses.replace(settings, key=key)
        with given.restored_on_error():
            return given.result(_call(fn, args[0], given, keyed))

    return quantized


def quantize_fn(
    fn: Callable[Parameters, Result],
    recipe: Rules = "mxfp8",
    *,
    backend: str = "auto",
    device: DeviceLike | None = None,
    key: jax.Array | None = None,
) -> Callable[Parameters, Result]:
    """`fn(params, ...)`, with every matmul that a parameter feeds quantized, gradients too.

    Only `params`, which may be any pytree, is traced. Other arguments reach `fn` as they are.
    Put `jit` and `grad` outside the wrapper, and `vmap` inside. `mxfp.report` lists the matmuls.
    Wrapping a wrapped function replaces its recipe. Routers and LoRA adapters are left alone,
    unless a pattern spells their name.

    What it reaches:

    - In `x @ (w * 0.5)`, `w` is quantized, and the product takes the scalar.
    - Columns of a weight, as in `x @ head[:, ids]`, and a weight in `jax.new_ref` are quantized.
      Rows, as in `table[ids]`, count as an activation.
    - A computed weight, and a matmul inside a custom derivative, a Pallas kernel or an unknown kind
      of call, are left alone with a warning.
    - A convolution, a lookup written as `one_hot(ids) @ table`, and a `ragged_dot_general` with
      batch axes, groups along the contraction or a `group_offset`, are left alone.
    - Your own calls of `quantized_dot` keep their recipe. The projections of `mxfp.attention`'s
      layers keep theirs where no rule matches.

    A weight's name is the last part of its path other than `kernel`, `weight` or `w`. A rule for
    one layer gives a warning if the index is traced, or picks among one matmul's experts.

    Outside `jit`, Python may read the values that `fn` computes, as a `generate` method does,
    though `report` cannot trace that. If it reads one between a router's matmul and its choice,
    that router is not found, and needs the rule None. What a call stores in the caller's containers
    stays there, except in those of `params`.

    Args:
      fn: a function whose first argument is its parameters.
      recipe: a recipe, or `{regex: recipe or None}` over parameter paths such as
        `layers/0/mlp/up/kernel`. The first full match wins; no match leaves a matmul alone.
        `r"layers/w\\[5\\]"` names one layer of a stack. None turns quantizing off. In place of
        a recipe, a function `(path, shape) -> recipe or None` chooses one for each weight.
        It is asked about float and packed weights of two axes or more, and must give a tied
        weight's paths one answer. An NNX model asks once, when it is wrapped, and so pickles
        even with a lambda. A function or a Linen model asks whenever it is traced.
      backend, device, key: as in `quantized_dot`.

    >>> mlp = lambda params, x: jax.nn.relu(x @ params["up"]) @ params["down"]
    >>> params = {"up": jnp.full((32, 32), 1.1), "down": jnp.eye(32)}
    >>> mxfp.quantize_fn(mlp, {"up": "mxfp4"})(params, jnp.ones(32))[0]
    Array(32., dtype=float32)
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}, not a function. Pass fn(params, ...).")
    if is_module(fn, "nnx") or is_module(fn, "linen"):
        raise TypeError(
            f"fn is a Flax module ({type(fn).__name__}), whose first argument is not its "
            "parameters. Use mxfp.quantize_model."
        )
    plain = fn.__wrapped__ if inspect.isfunction(fn) and fn in _wrappers else fn  # type: ignore[attr-defined]
    _wrappers.add(wrapper := wrap(plain, Settings.of(recipe, backend, device, key)))
    return wrapper
