"""The fixture `route`: each back end in turn, held to a table of what it supports."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import pytest

import mxfp
from tests.conftest import refused
from tests.support import hardware, oracle

MX_FLOATS = {"mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4"}
FP8 = {"fp8", "fp8_e5m2", "fp8_tensor", "fp8_block", "fp8_block2d"}
HAS_SCALED_MATMUL = hardware.ON_GPU or jax.__version_info__ >= (0, 11)


def supports(backend, formats, highest):
    """Whether a back end takes operands in this set of formats."""
    return {
        "reference": True,
        "tiled": formats <= MX_FLOATS | FP8 | {"nvfp4"} or formats <= {"int8", "mxint8"},
        "scaled_matmul": HAS_SCALED_MATMUL and (formats <= MX_FLOATS or formats == {"nvfp4"}),
        "hopper": formats <= (FP8 if highest else FP8 | MX_FLOATS) or formats == {"int8"},
    }[backend]


@dataclasses.dataclass
class Route:
    backend: str
    device: str | None

    def dot(self, lhs, rhs, dimension_numbers=None, **options):
        options |= {"backend": self.backend, "device": self.device}
        options.setdefault("preferred_element_type", jnp.float32)
        recipe = options.get("recipe", "mxfp8")
        entries = mxfp.RECIPES.get(recipe, recipe).forward
        pairs = zip((lhs, rhs), entries, strict=True)
        formats = {(x if isinstance(x, mxfp.QTensor) else entry).format.name for x, entry in pairs}
        if supports(self.backend, formats, options.get("precision") == "highest"):
            return mxfp.quantized_dot(lhs, rhs, dimension_numbers, **options)
        refused(self.backend, mxfp.quantized_dot, lhs, rhs, dimension_numbers, **options)

    def check(self, actual, lhs, rhs):
        uses_fp8_cores = hardware.ON_GPU and self.backend in ("hopper", "tiled")
        oracle.assert_product(actual, lhs, rhs, 3e-3 if uses_fp8_cores else 2e-5)


@pytest.fixture(
    params=[
        pytest.param("reference", marks=pytest.mark.slow),
        "tiled",
        "scaled_matmul",
        pytest.param("hopper", marks=hardware.needs_kernels),
    ]
)
def route(request):
    is_hopper = request.param == "hopper"
    with hardware.kernels() if is_hopper else contextlib.nullcontext():
        yield Route(request.param, hardware.H100 if is_hopper else None)
