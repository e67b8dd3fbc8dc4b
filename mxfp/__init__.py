"""MX and fp8 quantization and matrix multiplication for JAX.

`FORMATS` and `RECIPES` hold the `Format` and the `Recipe` behind each name.

>>> mxfp.FORMATS["nvfp4"].bits_per_value, mxfp.RECIPES["nvfp4"].hadamard
(4.5, 16)
"""

import pkgutil

# In a checkout, this directory shadows the installed package, which has rope and attention.
# This comes first, because the fingerprint of the source reads them on import.
__path__ = pkgutil.extend_path(__path__, __name__)

from mxfp import _pickles
from mxfp import optim as optim
from mxfp._checkpoints.exporting import export
from mxfp._checkpoints.files import load, save
from mxfp._compare.results import Comparison
from mxfp._compare.run import compare
from mxfp._dot.cross_entropy import linear_cross_entropy
from mxfp._dot.dot import quantized_dot
from mxfp._dot.einsum import quantized_einsum
from mxfp._dot.explain import explain
from mxfp._dot.quantize import quantize
from mxfp._dot.ragged import quantized_ragged_dot
from mxfp._dot.recipes import RECIPES, Recipe
from mxfp._models.capture import capture
from mxfp._models.flax.modules import quantize_model
from mxfp._models.functions import quantize_fn
from mxfp._models.microbatches import accumulate
from mxfp._models.moe import quantized_moe
from mxfp._models.packing.params import quantize_params
from mxfp._models.report import Report, report
from mxfp._numerics.concatenation import concatenate
from mxfp._numerics.formats import FORMATS, Format, Quantizer
from mxfp._numerics.qtensor import QTensor
from mxfp._numerics.qwix import from_qwix, to_qwix
from mxfp._numerics.shardings import leaf_shardings
from mxfp._ops.routing.plan import Plan
from mxfp._tuning.calibration import calibrate
from mxfp._tuning.choosing import choose_rules
from mxfp._tuning.monitor import monitor

__version__ = "0.2.0"

_pickles.register_former_modules()

__all__ = [
    "FORMATS",
    "RECIPES",
    "Comparison",
    "Format",
    "Plan",
    "QTensor",
    "Quantizer",
    "Recipe",
    "Report",
    "accumulate",
    "calibrate",
    "capture",
    "choose_rules",
    "compare",
    "concatenate",
    "explain",
    "export",
    "from_qwix",
    "leaf_shardings",
    "linear_cross_entropy",
    "load",
    "monitor",
    "quantize",
    "quantize_fn",
    "quantize_model",
    "quantize_params",
    "quantized_dot",
    "quantized_einsum",
    "quantized_moe",
    "quantized_ragged_dot",
    "report",
    "save",
    "to_qwix",
]
_pickles.use_public_names(__name__)
