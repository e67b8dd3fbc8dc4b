import functools
import gc
import importlib.metadata
import importlib.util
import os
import pathlib

# The kernel interpreter blocks one XLA thread for each warpgroup, so it needs more than two.
os.environ.setdefault("PJRT_NPROC", "16")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Compiling takes most of the time, and these flags halve it. A GPU's code stays optimized.
if not importlib.util.find_spec("jax_plugins"):
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if importlib.metadata.version("jax").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)

import hypothesis
import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

gc.set_threshold(100_000)  # Tracing makes many objects, and little garbage.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and jax.__version_info__ < (0, 11):
        pytest.skip("the kernels need jax 0.11")


def refused(name, fn, /, *args, **options):
    """Skips a test, but fails it unless the back end `name` refuses the call as its table says."""
    with pytest.raises(ValueError, match=f"backend='{name}' cannot run this"):
        fn(*args, **options)
    pytest.skip(f"{name} declines the case, as its table says")


def pytest_sessionfinish():
    gc.freeze()  # Or pytest searches JAX's caches for garbage, until xdist interrupts it.


@pytest.fixture(autouse=True, scope="session")
def compile_with_less_work():
    """Parallel tests on a GPU wait for the cores that compile their kernels."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ and jax.default_backend() == "gpu":
            # A small program catches up with the background, and compiles each kernel again.
            patch.setattr("mxfp._mosaic.compiling._compile", lambda exported: None)
            # Mosaic starts ptxas at each cast of a narrow type, to ask for its version.
            mosaic = importlib.import_module("jax._src.lib.mosaic_gpu")._mosaic_gpu_ext
            version = functools.cache(mosaic._get_ptxas_isa_version)
            patch.setattr(mosaic, "_get_ptxas_isa_version", version)
        yield


@pytest.fixture(autouse=True, scope="module")
def few_mappings():
    """Compiled programs hold memory mappings, and XLA crashes at Linux's limit of 65530."""
    mappings = pathlib.Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
