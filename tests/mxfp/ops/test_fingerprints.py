"""On an Auto mesh, the persistent cache tells our calls apart only by their fingerprints."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import mxfp
from mxfp.attention import KVCache, cached_attention, dot_product_attention
from tests.support import hardware

ROOT = pathlib.Path(__file__).parents[3]


def fingerprints(fn, *arguments):
    mesh = jax.make_mesh(
        (2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    with jax.set_mesh(mesh):
        text = jax.jit(fn).lower(*jax.eval_shape(lambda: arguments)).as_text()
    found = re.findall(r'mxfp_call = "(\w+)"', text)
    assert found
    return " ".join(found)


def of_scanned_caches(**options):
    def layer(x, each):
        cache = each[1].append(x @ each[0], x, device=hardware.H100)
        return cached_attention(x, cache, device=hardware.H100, **options), cache

    model = mxfp.quantize_fn(lambda w, x, caches: lax.scan(layer, x, (w, caches)))
    weights, x = jnp.ones((3, 64, 64), jnp.bfloat16), jnp.ones((2, 1, 1, 64), jnp.bfloat16)
    caches = jax.vmap(lambda _: KVCache.create(2, 128, 1, 64))(weights)
    return fingerprints(model, weights, x, caches)


def of_attention(**options):
    gradient = jax.grad(lambda x: dot_product_attention(x, x, x, **options).sum())
    return fingerprints(gradient, jnp.ones((2, 8, 2, 32)))


def of_a_dot(**options):
    gradient = jax.grad(lambda x: mxfp.quantized_dot(x, x, **options).sum())
    return fingerprints(gradient, jnp.ones((64, 64)))


def of_a_fused_dot(fn):
    model = mxfp.quantize_fn(lambda w, x: fn(x) @ w, device=hardware.H100)
    return fingerprints(model, *[jnp.ones((4096, 4096), jnp.bfloat16)] * 2)


SCALES = [{}, {"scale": 0.5}, {"scale": 0.5 + 1e-9}, {"softcap": 0.5}]
ROUNDINGS = "mxfp8", "mxfp4", mxfp.Quantizer("mxfp4", "floor"), mxfp.Format("e4m3", 64, "f32")
FACTORS = [{"fn": lambda x, c=c: jax.nn.silu(x * c)} for c in (2.0, 3.0)] + [{"fn": jax.nn.silu}]


@pytest.mark.parametrize(
    ("program", "options"),
    [
        pytest.param(of_scanned_caches, SCALES, marks=hardware.needs_kernels),
        pytest.param(of_a_fused_dot, FACTORS, marks=hardware.needs_kernels),
        (of_attention, [*SCALES, {"is_causal": True}, {"local_window_size": 2}]),
        (of_a_dot, [{"recipe": recipe} for recipe in ROUNDINGS] + [{"backend": "tiled"}]),
    ],
)
def test_calls_that_differ_have_different_fingerprints(program, options):
    assert len({program(**each) for each in options}) == len(options)


@pytest.mark.slow
def test_fingerprints_change_with_the_source_and_not_with_the_process(tmp_path):
    for folder in ("mxfp", "mxfp/rope", "mxfp/attention"):
        shutil.copytree(ROOT / folder.removeprefix("mxfp/"), tmp_path / folder)
    script = (
        "import tests.conftest; from tests.mxfp.ops.test_fingerprints import *;"
        f"assert mxfp.__file__.startswith({str(tmp_path)!r});"
        "print(of_attention(), of_a_dot(recipe='nvfp4'))"
    )

    def in_a_process(seed):
        env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": seed}
        return subprocess.check_output(
            [sys.executable, "-c", script], env=env, cwd=tmp_path
        ).split()

    before = in_a_process("1")
    assert before == f"{of_attention()} {of_a_dot(recipe='nvfp4')}".encode().split()
    with (tmp_path / "mxfp/attention/backends/tiled.py").open("a") as file:
        file.write("# An upgrade.\n")
    assert not set(before) & set(in_a_process("2"))
