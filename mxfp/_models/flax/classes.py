"""The classes of wrapped Flax modules: subclasses that are made on demand, and can be pickled."""

import copyreg
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from mxfp._models.settings import Settings

_WRAPPING, _KEY = "_mxfp_wrapping", "_mxfp_key"


class Wrapping(NamedTuple):
    """A wrapped class is `make(plain, settings)`."""

    make: Callable[[type, Settings], type]
    plain: type
    settings: Settings


def wrapping_of(cls: type) -> Wrapping | None:
    return vars(cls).get(_WRAPPING)


def plain_class(module: Any) -> type:
    return wrapping.plain if (wrapping := wrapping_of(type(module))) else type(module)


def set_class(module: Any, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)


@dataclasses.dataclass(frozen=True, eq=False)
class _Key:
    """Flax takes this for a static attribute, so the module's state is that of the plain one."""

    value: jax.Array


def key_of(module: Any) -> jax.Array | None:
    return vars(module)[_KEY].value if _KEY in vars(module) else None


def move_key(settings: Settings, module: Any) -> Settings:
    """The settings for an NNX module's class, once the module itself holds their key.

    JAX never frees a class that is a pytree, so there must not be a new one for each key.
    """
    vars(module).pop(_KEY, None)
    if settings.key is None or isinstance(module, Mapping):  # Its attributes are its items.
        return settings
    vars(module)[_KEY] = _Key(settings.key)
    return dataclasses.replace(settings, key=None)


def _make_class(make: Callable[[type, Settings], type], plain: type, settings: Settings) -> type:
    return make(plain, settings)


_shared_class = functools.cache(_make_class)


def wrapped_class(make: Callable[[type, Settings], type], plain: type, settings: Settings) -> type:
    """Equal wrappers share their classes, and so their compiled programs."""
    # The cache must not keep what is new with each wrapper.
    is_shared = settings.key is None and not settings.has_questions
    return (_shared_class if is_shared else _make_class)(make, plain, settings)


def _reduce(cls: type) -> Any:
    wrapping = wrapping_of(cls)
    return (wrapped_class, tuple(wrapping)) if wrapping else cls.__qualname__


@functools.cache
def _metaclass(base: type) -> type:
    """Pickle finds a class by its name, unless it has been told about the class's metaclass."""
    metaclass = type(base.__name__, (base,), {})
    copyreg.pickle(metaclass, _reduce)
    return metaclass


def subclass(wrapping: Wrapping, methods: dict[str, Any], **options: Any) -> type:
    """A subclass with these methods, which passes for the plain class in all else."""
    cls = wrapping.plain
    looks = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace = methods | looks | {_WRAPPING: wrapping}
    options["metaclass"] = _metaclass(type(cls))
    return types.new_class(cls.__name__, (cls,), options, lambda body: body.update(namespace))
