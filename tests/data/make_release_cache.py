"""Writes a cache to release/ in three ways, with a next token and what attention gave for it.

Run it with mxfp at commit 9b8281f on the path, and orbax-checkpoint installed.
"""

import pathlib
import pickle

import numpy as np
import orbax.checkpoint as ocp

import mxfp
from mxfp.attention import KVCache, cached_attention

assert not hasattr(KVCache, "center"), f"{mxfp.__file__} is not that release"
ROOT = pathlib.Path(__file__).resolve().with_name("release")

q, k, v = np.random.default_rng(0).normal(size=(3, 1, 5, 1, 32)).astype(np.float32)
cache = KVCache.create(1, 8, 1, 32).append(k[:, :4], v[:, :4])
q, k, v = new = [x[:, 4:] for x in (q, k, v)]
result = cached_attention(q, cache.append(k, v), softcap=5.0, backend="reference")
mxfp.save(ROOT / "cache.safetensors", {"cache": cache, "next": new, "result": result})
(ROOT / "cache.pickle").write_bytes(pickle.dumps(cache))
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(ROOT / "orbax_cache", {"cache": cache}, force=True)
