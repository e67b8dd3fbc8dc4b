"""What all the Mosaic GPU kernels share."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy(module: str, name: str) -> Callable[..., Any]:
    """A function of a kernel's module. That is imported on first use, as an older jax cannot."""
    return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)
