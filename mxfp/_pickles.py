"""A pickle names the module of each class in it. These names keep every release's opening."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_FORMER_MODULES = {
    "mxfp._formats": "mxfp._numerics.formats",
    "mxfp._plan": "mxfp._ops.routing.plan",
    "mxfp._qtensor": "mxfp._numerics.qtensor",
    "mxfp._recipes": "mxfp._dot.recipes",
    "mxfp._routing": "mxfp._ops.routing",
    "mxfp._routing.plan": "mxfp._ops.routing.plan",
    "mxfp._models.classes": "mxfp._models.flax.classes",
    "mxfp._models.modules": "mxfp._models.flax.modules",
    "mxfp._models.nnx_graph": "mxfp._models.flax.nnx_graph",
    "mxfp.attention._cache": "mxfp.attention.cache.kv_cache",
    "mxfp.attention._flax": "mxfp.attention.layers.attention_fn",
    "mxfp.attention._latent": "mxfp.attention.layers.latent",
    "mxfp.attention._layers": "mxfp.attention.layers.grouped_query",
    "mxfp.attention._paged": "mxfp.attention.cache.pages",
    "mxfp.attention._sparse": "mxfp.attention.sparse",
    "mxfp.attention._sparse.layer": "mxfp.attention.layers.block_sparse",
}


class _FormerModules:
    """Imports a module by its former name, and only on demand, since some of them import Flax."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _FORMER_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_FORMER_MODULES[module.__name__])


def register_former_modules() -> None:
    sys.meta_path.insert(0, _FormerModules())  # type: ignore[arg-type]
