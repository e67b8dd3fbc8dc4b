"""Jobs of attention with the options that real models use, beside cuDNN in bf16."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from examples.benchmarks import models
from examples.benchmarks.harness import random
from examples.benchmarks.stopwatch import Entrant, Job
from mxfp.attention import dot_product_attention

BATCH = 2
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


JOBS = {
    f"attention-{name}{suffix}": functools.partial(job, name, with_gradients=bool(suffix))
    for name in CASES
    for suffix in ("", "-gradients")
}
