"""A pickle names the module of each class in it. These names keep every release's opening."""

import sys

from mxfp._dot import recipes
from mxfp._numerics import formats, qtensor
from mxfp._routing import plan


def register_former_modules() -> None:
    former = {"_formats": formats, "_plan": plan, "_qtensor": qtensor, "_recipes": recipes}
    sys.modules.update({f"mxfp.{name}": module for name, module in former.items()})
