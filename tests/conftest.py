import gc
import importlib.metadata
import os

# The kernel interpreter blocks one XLA thread for each warpgroup, so it needs more than two.
os.environ.setdefault("PJRT_NPROC", "16")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Compiling takes most of the time. This halves it, on the one jax that has all these options.
if importlib.metadata.version("jax").startswith("0.10."):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0 "
        "--xla_cpu_parallel_codegen_split_count=1",
    )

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


class _Refused(BaseException):
    pass


def refused(name, fn, /, *args, **options):
    """Ends a test, which passes if the back end `name` refuses the call as its table says."""
    with pytest.raises(ValueError, match=f"backend='{name}' cannot run this"):
        fn(*args, **options)
    raise _Refused


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    try:
        return (yield)
    except _Refused:
        return True


def pytest_sessionfinish():
    gc.freeze()  # Or pytest searches JAX's caches for garbage, until xdist interrupts it.


@pytest.fixture
def rng():
    return np.random.default_rng(0)
