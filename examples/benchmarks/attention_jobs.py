"""Jobs of attention with the options that real models use, beside cuDNN in bf16."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples.benchmarks import models
from examples.benchmarks.harness import random
from examples.benchmarks.stopwatch import Entrant, Job
from mxfp.attention import (
    KVCache,
    KVPages,
    cached_attention,
    dot_product_attention,
    paged_attention,
)

BATCH, PAGE_SIZE = 2, 16
Options = dict[str, Any]


class Case(NamedTuple):
    """What sets a job apart from plain causal attention.

    Attributes:
      arrays: makes the options that are traced. They get no gradient.
      peer_lacks: the options that cuDNN runs without.
    """

    options: Mapping[str, Any] = {}
    arrays: Callable[["Case"], Options] = lambda _: {}
    peer_lacks: tuple[str, ...] = ()
    formats: tuple[str | None, ...] = ("fp8",)
    length: int = 4096
    heads: int = 32
    key_heads: int = 8
    dim: int = 128
    value_dim: int = 128


def _lengths(case: Case) -> Options:
    lengths = jnp.array([case.length, case.length * 3000 // 4096])
    return {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}


def _sinks(case: Case) -> Options:
    return {"sinks": random(4, case.heads, dtype=jnp.float32)}


def _segments(case: Case) -> Options:
    return {"segment_ids": jnp.tile(jnp.arange(case.length) // 1100, (BATCH, 1))}


def _bias(case: Case) -> Options:
    return {"bias": random(4, 1, case.heads, case.length, case.length)}


CASES = {
    "causal": Case(formats=("fp8", None)),
    "long": Case(length=8192),
    "window": Case({"local_window_size": (1023, 0)}),
    "lengths": Case(arrays=_lengths),
    "sinks": Case(arrays=_sinks, peer_lacks=("sinks",)),
    "segments": Case(arrays=_segments, peer_lacks=("segment_ids",), formats=("fp8", None)),
    "softcap": Case({"softcap": 30.0}, peer_lacks=("softcap",)),
    "heads-256": Case(heads=16, dim=256, value_dim=256),
    "heads-64": Case(dim=64, value_dim=64),
    "latent": Case(key_heads=32, dim=192),
    "bias": Case({"is_causal": False}, _bias, formats=("fp8", None), length=2048),
}


def inputs(case: Case) -> tuple[Any, ...]:
    """q, k, v, a cotangent, and the traced options."""
    heads = case.heads, case.key_heads, case.key_heads, case.heads
    dims = case.dim, case.dim, case.value_dim, case.value_dim
    shapes = enumerate(zip(heads, dims, strict=True))
    return *(random(i, BATCH, case.length, *shape) for i, shape in shapes), case.arrays(case)


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
    if k.shape == v.shape:
        return models.attention(q, k, v, **options)
    # `jax.nn` refuses values that are narrower than the keys, although cuDNN takes them.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    assert options == {"is_causal": True}
    scale = q.shape[3] ** -0.5
    return cudnn.dot_product_attention(q, k, v, scale=scale, mask_type=cudnn.MaskType.CAUSAL)


def job(name: str, with_gradients: bool) -> Job:
    case = CASES[name]

    def stepper(attention: models.Function, without: tuple[str, ...] = ()) -> Callable[..., Any]:
        def step(
            q: jax.Array, k: jax.Array, v: jax.Array, cotangent: jax.Array, arrays: Options
        ) -> Any:
            options = {"is_causal": True, **case.options, **arrays}
            fn = functools.partial(attention, **{n: options[n] for n in options.keys() - without})
            if not with_gradients:
                return fn(q, k, v)
            out, pullback = jax.vjp(fn, q, k, v)
            return out, pullback(cotangent)

        return step

    def ours(**options: Any) -> Callable[..., Any]:
        return stepper(functools.partial(dot_product_attention, **options))

    # cuDNN leaves garbage in padded rows.
    is_comparable = not case.peer_lacks and case.arrays is not _lengths
    peer = Entrant(stepper(_cudnn, case.peer_lacks), is_comparable=is_comparable)
    entrants = {", no ".join(("bf16, cuDNN", *case.peer_lacks)): peer}
    entrants |= {f"**`{format}`**": Entrant(ours(format=format)) for format in case.formats}
    return Job(functools.partial(inputs, case), entrants, 0.12, ours(format=None, backend="tiled"))


def decode(batch: int, keys: int) -> Job:
    """One token for each row of a full cache, by the kernel that GPUs before Hopper run too."""

    def inputs() -> tuple[jax.Array, ...]:
        return random(0, batch, 1, 32, 128), *(random(i, batch, keys, 8, 128) for i in (1, 2))

    def prepare(format: str, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[Any, ...]:
        return q, KVCache.create(*k.shape, format).append(k, v)

    attend = functools.partial(cached_attention, backend="ampere")
    ours = {
        f"**`{x}`, on `ampere`**": Entrant(attend, functools.partial(prepare, x))
        for x in ("fp8", "mxfp8")
    }
    return Job(inputs, {"bf16, cuDNN": Entrant(models.attention), **ours}, 0.12)


def mixed(rows: int = 128, keys: int = 2048) -> Job:
    """A prompt of so many `keys`, and one token for each of the other rows, which are as long."""

    def inputs() -> tuple[jax.Array, ...]:
        prompt, singles = random(0, 1, keys, 32, 128), random(1, rows - 1, 1, 32, 128)
        return prompt, singles, *(random(i, rows, keys, 8, 128) for i in (2, 3))

    def unpaged(prompt: Any, singles: Any, k: Any, v: Any) -> tuple[Any, ...]:
        return prompt, singles, (k[:1], v[:1]), (k[1:], v[1:])

    def by_cudnn(prompt: Any, singles: Any, first: Any, others: Any) -> Any:
        return models.attention(prompt, *first, is_causal=True), models.attention(singles, *others)

    def paged(prompt: Any, singles: Any, k: Any, v: Any) -> tuple[Any, ...]:
        table = np.random.default_rng(0).permutation(rows * keys // PAGE_SIZE).reshape(rows, -1)
        slots = (table[..., None] * PAGE_SIZE + np.arange(PAGE_SIZE)[None, None]).ravel()
        pages = KVPages.create(table.size, PAGE_SIZE, 8, 128)
        pages = pages.write(k.reshape(-1, 8, 128), v.reshape(-1, 8, 128), slots)
        return prompt, singles, pages, jnp.asarray(table), jnp.full(rows, keys)

    def apart(prompt: Any, singles: Any, pages: KVPages, table: Any, lengths: Any) -> Any:
        first = paged_attention(prompt, pages, table[:1], lengths[:1])
        return first, paged_attention(singles, pages, table[1:], lengths[1:])

    def packed(*arrays: Any) -> tuple[Any, ...]:
        prompt, singles, *rest = paged(*arrays)
        starts = jnp.asarray([0, *range(keys, keys + rows)])
        return jnp.concatenate([prompt[0], singles[:, 0]]), *rest, starts

    def together(q: Any, pages: KVPages, table: Any, lengths: Any, starts: Any) -> Any:
        return paged_attention(q, pages, table, lengths, query_starts=starts)

    def split(out: jax.Array) -> Any:
        return out[None, :keys], out[keys:, None]

    entrants = {
        "bf16, cuDNN, two calls without pages": Entrant(by_cudnn, unpaged),
        "**`fp8`, two calls**": Entrant(apart, paged),
        "**`fp8`, one call**": Entrant(together, packed, arrange=split),
    }
    return Job(inputs, entrants, 0.12)


JOBS = {
    f"attention-{name}{suffix}": functools.partial(job, name, with_gradients=bool(suffix))
    for name in CASES
    for suffix in ("", "-gradients")
} | {
    "attention-decode": functools.partial(decode, 16, 16384),
    "attention-short-rows": functools.partial(decode, 128, 256),
    "attention-mixed": mixed,
}
