"""A pickle names the module of each class and function in it, and must outlive moves of files."""

import functools
import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each module that a release's pickles name and that is gone, where its names are now.
_FORMER_MODULES = {
    "mxfp._formats": "mxfp",
    "mxfp._plan": "mxfp",
    "mxfp._qtensor": "mxfp",
    "mxfp._recipes": "mxfp",
    "mxfp._routing": "mxfp",
    "mxfp._routing.plan": "mxfp",
    "mxfp._models.classes": "mxfp._models.flax.classes",
    "mxfp._models.modules": "mxfp._models.flax.modules",
    "mxfp._models.nnx_graph": "mxfp._models.flax.nnx_graph",
    "mxfp.attention._cache": "mxfp.attention",
    "mxfp.attention._flax": "mxfp.attention",
    "mxfp.attention._latent": "mxfp.attention",
    "mxfp.attention._layers": "mxfp.attention.layers.grouped_query",
    "mxfp.attention._paged": "mxfp.attention",
    "mxfp.attention._sparse": "mxfp.attention",
    "mxfp.attention._sparse.layer": "mxfp.attention",
    "mxfp.attention._sparse.pages": "mxfp.attention",
    "mxfp.attention._sparse.scores": "mxfp.attention",
    "mxfp.attention._sparse.selection": "mxfp.attention",
}


class _FormerModules(MetaPathFinder, Loader):
    """Imports a module by its former name, and only on demand, since some of them import Flax."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _FORMER_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        present = importlib.import_module(_FORMER_MODULES[module.__name__])
        vars(module)["__getattr__"] = functools.partial(getattr, present)


def register_former_modules() -> None:
    sys.meta_path.insert(0, _FormerModules())
    # This module has become a package, which the finder cannot stand in for.
    vars(sys.modules["mxfp._models.packing"]).update(
        quantize_params=sys.modules["mxfp"].quantize_params
    )


def use_public_names(package: str) -> None:
    """Has the classes and functions in a package's `__all__` pickle as its own."""
    module = sys.modules[package]
    for name in module.__all__:
        if callable(member := getattr(module, name)):
            member.__module__ = package
