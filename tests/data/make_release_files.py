"""Writes release/: pickles and an Orbax checkpoint, which every later version must open.

Run it with mxfp at commit d675820 on the path, and orbax-checkpoint installed.
"""

import pathlib
import pickle

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import mxfp
from mxfp.attention import KVCache

assert mxfp.QTensor.__module__ == "mxfp._qtensor", f"{mxfp.__file__} is not that release"
ROOT = pathlib.Path(__file__).resolve().with_name("release")
ROOT.mkdir(exist_ok=True)

x = np.random.default_rng(0).normal(size=(3, 35)).astype(np.float32)
tensors = {name: mxfp.quantize(x, name) for name in ("mxfp6", "nvfp4", "fp8_block2d")}
keys = jnp.asarray(x[None, :, None, :32])
objects = {
    "x": x,
    "tensors": tensors,
    "format": mxfp.Format("e4m3", 64, "f32"),
    "quantizer": mxfp.Quantizer("mxfp4", "even", stochastic=True),
    "recipe": mxfp.RECIPES["nvfp4"],
    "plan": mxfp.explain(jnp.ones((8, 64)), jnp.ones((64, 2)), device="TPU v6e"),
    "cache": KVCache.create(1, 4, 1, 32, "mxfp4", jnp.float32).append(keys, 2 * keys),
}
(ROOT / "objects.pickle").write_bytes(pickle.dumps(objects))
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(ROOT / "orbax", tensors, force=True)
