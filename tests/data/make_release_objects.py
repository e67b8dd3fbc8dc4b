"""Writes release/public.pickle.gz: a pickle of each kind of public object, and what it computed.

Run it with mxfp at commit 9b8281f on the path, on the oldest jax that is supported.
"""

import functools
import gzip
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import mxfp
from mxfp import attention, rope

assert mxfp.Plan.__module__ == "mxfp._routing.plan", f"{mxfp.__file__} is not that release"
x, w = (np.random.default_rng(0).normal(size=s).astype("f") for s in ((1, 4, 32), (32, 32)))
heads, rngs, params = x[:, :, None], nnx.Rngs(0), {"w": w}
entries = {}


def keep(name, value, result=None):
    """Pickles each value apart, so that one that does not open fails one test."""
    entries[name] = pickle.dumps(value), jax.device_get(result)


def layer(params, x):
    return x @ params["w"]


def linear(**options):
    return nnx.Linear(32, 8, rngs=rngs, **options)


def without_initializers(model):
    """They are closures, so Flax's own layers do not pickle with them."""
    for _, module in nnx.iter_graph(model):
        for name in [*getattr(module, "__dict__", ())]:
            if name.endswith("_init"):
                setattr(module, name, None)
    return model


keep("names", {p.__name__: {n: getattr(p, n) for n in p.__all__} for p in (mxfp, rope, attention)})

wrapped = mxfp.quantize_fn(layer, "mxfp4")
operands = mxfp.capture(layer, params, x)
results = {
    "plan": attention.explain(heads, heads, heads, device="TPU v6e"),
    "report": mxfp.report(wrapped, params, x),
    "comparison": mxfp.compare(operands, ["mxfp4"], ["reference"], progress=False),
    "monitoring": mxfp.monitor(lambda p: wrapped(p, x).sum(), params)[1],
}
for name, result in results.items():
    keep(name, result, str(result))

packed = mxfp.quantize_params(layer, params, x, format="nvfp4")
keep("packed parameters", packed, wrapped(packed, x))
cache = attention.KVCache.create(1, 8, 1, 32, "fp8", jnp.float32).append(heads, 2 * heads)
keep("cache", cache, attention.cached_attention(heads, cache))
pages = attention.KVPages.create(2, 4, 1, 32, "mxfp8", jnp.float32)
pages, table = pages.write(heads[0], 2 * heads[0], 4 + jnp.arange(4)), jnp.array([[1]])
keep("pages", pages, attention.paged_attention(heads, pages, table, jnp.array([4])))

rotation = rope.Rope(32, scaling=rope.Yarn(4.0, 16))
keep("tables", (rotation, tables := rotation.cos_sin(jnp.arange(4))), rotation(heads, tables))
for model in rope.RotaryEmbedding(embedding_dims=32), rope.YarnRotaryEmbedding(32):
    keep(type(model).__name__, model, model(heads))

decoding = attention.GroupedQueryAttention(1, 32, rngs=rngs)
decoding.init_cache((1, 8, 32))
decoding(x, decode=True)
keep("decoding layer", without_initializers(decoding), nnx.clone(decoding)(x[:, :1], decode=True))
widths = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 32, "v_head_dim": 16}
two_layers = nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), linear())
models = {
    "grouped-query layer": attention.GroupedQueryAttention(1, 32, recipe="fp8", rngs=rngs),
    "latent layer": attention.LatentAttention(1, 32, q_lora_rank=8, **widths, rngs=rngs),
    "sparse layer": attention.BlockSparseAttention(1, 32, k=2, block_size=2, rngs=rngs),
    "NNX with our dot": linear(dot_general=functools.partial(mxfp.quantized_dot, recipe="mxfp4")),
    "wrapped NNX": mxfp.quantize_model(two_layers, {"layers/0/kernel": "mxfp4"}),
    "wrapped NNX with a key": mxfp.quantize_model(linear(), "nvfp4", key=jax.random.key(0)),
    "packed NNX": mxfp.quantize_params(mxfp.quantize_model(linear(), "mxfp4"), x, format="mxfp4"),
}
for name, model in models.items():
    keep(name, without_initializers(model), model(x))

dense = linen.Dense(32, use_bias=False, kernel_init=linen.initializers.zeros)
model, variables = mxfp.quantize_model(dense, "mxfp4"), {"params": {"kernel": w}}
keep("wrapped Linen", (model, variables), model.apply(variables, x))
variables = mxfp.quantize_params(model, variables, x, format="mxfp6")
keep("packed Linen", (model, variables), model.apply(variables, x))

path = pathlib.Path(__file__).resolve().with_name("release") / "public.pickle.gz"
path.write_bytes(gzip.compress(pickle.dumps((x, entries)), mtime=0))
