"""Jobs of a server with packed weights: a prefill, or a token for each sequence from its cache."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import mxfp
from examples.benchmarks import models, peers
from examples.benchmarks.harness import random
from examples.benchmarks.stopwatch import CARRIED_STEPS, Entrant, Job
from mxfp.attention import KVCache, cached_attention
from mxfp.rope import Rope

SIZES, LAYERS, PROMPT = models.LLAMA_8B, 8, 1024
ROPE = Rope(SIZES.head, theta=models.THETA)
TOKENS = {"mxfp4": "mxfp8", "fp8": "fp8"}  # The recipe for each format of weights, in serving.


class PlainCache(NamedTuple):
    """Rows of bf16 that grow together."""

    keys: jax.Array
    values: jax.Array
    lengths: jax.Array

    @classmethod
    def create(cls, *shape: int) -> "PlainCache":
        keys, values = (jnp.zeros(shape, jnp.bfloat16) for _ in range(2))
        return cls(keys, values, jnp.zeros(shape[0], jnp.int32))

    def append(self, k: jax.Array, v: jax.Array) -> "PlainCache":
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), self.lengths[0], 1)
            for old, new in ((self.keys, k), (self.values, v))
        )
        return PlainCache(keys, values, self.lengths + k.shape[1])


def _attend(q: jax.Array, cache: Any, backend: str) -> jax.Array:
    if isinstance(cache, KVCache):
        return cached_attention(q, cache, backend=backend)
    operands = q.astype(cache.keys.dtype), cache.keys, cache.values
    return models.attention(*operands, key_value_seq_lengths=cache.lengths).astype(q.dtype)


def _joined(params: models.Params) -> models.Params:
    """With one matrix for the projections that read one input, as inference servers have."""
    rest = dict(params)
    return {
        whole: jnp.concatenate([rest.pop(name) for name in whole.split("+")], axis=-1)
        for whole in ("q+k+v", "gate+up")
    } | rest


def _dot_by_rows(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x @ weight.T


_DOTS = {False: jnp.matmul, True: _dot_by_rows}


def _held(layers: list[models.Params], by_rows: bool) -> list[models.Params]:
    return jax.tree.map(jnp.transpose, layers) if by_rows else layers


def _for_qwix(layers: list[models.Params], dtype: Any = jnp.float8_e4m3fn) -> list[models.Params]:
    return jax.tree.map(lambda w: peers.qwix_rows(w.T, dtype) if w.ndim == 2 else w, layers)


def _name(format: str, recipe: str | None, by_rows: bool) -> str:
    return f"**`{format}`{f', `{recipe}` tokens' * bool(recipe)}{', [N, K]' * by_rows}**"


def _project(
    x: jax.Array, params: models.Params, whole: str, ends: list[int], dot: models.Function
) -> list[jax.Array]:
    if whole in params:
        return jnp.split(dot(x, params[whole]), ends, axis=-1)
    return [dot(x, params[name]) for name in whole.split("+")]


def _layer(
    x: jax.Array, params: models.Params, cache: Any, backend: str, dot: models.Function
) -> tuple[jax.Array, Any]:
    normed, positions = models.rms_norm(x, params["attention_norm"]), cache.lengths[:, None]
    ends = [SIZES.width, SIZES.width + SIZES.key_heads * SIZES.head]
    q, k, v = (
        y.reshape(len(x), 1, -1, SIZES.head) for y in _project(normed, params, "q+k+v", ends, dot)
    )
    cache = cache.append(ROPE(k, positions), v)
    x += dot(_attend(ROPE(q, positions), cache, backend).reshape(x.shape), params["out"])
    normed = models.rms_norm(x, params["mlp_norm"])
    gate, up = _project(normed, params, "gate+up", [SIZES.hidden], dot)
    return x + dot(jax.nn.silu(gate) * up, params["down"]), cache


def _model(
    params: Any, x: jax.Array, caches: Any, backend: str = "auto", dot: models.Function = jnp.matmul
) -> tuple[jax.Array, Any]:
    """Unrolled over lists of layers, or scanned over stacks."""
    if not isinstance(params, list):
        return jax.lax.scan(lambda x, layer: _layer(x, *layer, backend, dot), x, (params, caches))
    updated = []
    for layer, cache in zip(params, caches, strict=True):
        x, cache = _layer(x, layer, cache, backend, dot)
        updated.append(cache)
    return x, updated


def job(
    formats: tuple[str, ...] = ("mxfp4", "fp8"),
    batch: int = 1,
    scan: bool = False,
    dtype: Any = jnp.bfloat16,
    is_read: bool = False,
    backend: str = "auto",
    prompt: int = PROMPT,
    serves: bool = False,
) -> Job:
    """Our entrants compute in `dtype`, on `backend`. If each token `is_read`, the host waits.

    The peers have their weights `_joined`, which is their fastest form. A job that `serves`
    quantizes the tokens too, and holds our weights both ways.
    """

    def inputs() -> tuple[Any, ...]:
        params, x = models.inputs(SIZES._replace(batch=batch, length=1), LAYERS)
        tokens = (random(i, LAYERS, batch, prompt, SIZES.key_heads, SIZES.head) for i in range(2))
        return jax.tree.map(lambda w: w.astype(x.dtype), params), x, *tokens

    def model(by_rows: bool) -> Any:
        return functools.partial(_model, backend=backend, dot=_DOTS[by_rows])

    def prepare(
        format: str | None, scan: bool, by_rows: bool, params: Any, x: Any, k: Any, v: Any
    ) -> tuple[Any, ...]:
        kind = KVCache if format else PlainCache
        empty = kind.create(batch, prompt + CARRIED_STEPS, SIZES.key_heads, SIZES.head)
        layers = (
            _held(models.unstacked(params if format else _joined(params)), by_rows),
            [empty.append(k[i], v[i]) for i in range(LAYERS)],
        )
        params, caches = (
            jax.tree.map(lambda *xs: jnp.stack(xs), *x) if scan else x for x in layers
        )
        if format:
            params, x = jax.tree.map(lambda w: w.astype(dtype), (params, x))
            params = mxfp.quantize_params(model(by_rows), params, x, caches, format=format)
        return params, x, caches

    def entrant(
        format: str | None, scan: bool, recipe: str | None = None, by_rows: bool = False
    ) -> Entrant:
        fn = mxfp.quantize_fn(model(by_rows), recipe, backend=backend) if format else _model
        arguments = functools.partial(prepare, format, scan, by_rows)
        return Entrant(fn, arguments, carries=True, waits=is_read)

    def by_qwix(dot: models.Function, packed: Any, options: Any = None) -> Entrant:
        def arguments(*given: Any) -> tuple[Any, ...]:
            params, *others = prepare(None, False, False, *given)
            return _for_qwix(params, packed), *others

        fn = functools.partial(_model, dot=dot)
        return Entrant(fn, arguments, options, carries=True, waits=is_read)

    entrants = {"bf16, unrolled": entrant(None, False)}
    if serves:  # Scanned, bf16 takes three times as long, and leaves the others no room.
        entrants["qwix's fp8"] = by_qwix(peers.qwix_serving_dot, jnp.float8_e4m3fn)
    else:
        entrants["bf16, scanned"] = entrant(None, True)
        entrants["bf16, Triton"] = entrant(None, False)._replace(compiler_options=peers.TRITON)
        for who, packed in peers.QWIX_WEIGHTS.items():
            entrants[who] = by_qwix(peers.qwix_weight_only_dot, packed, peers.TRITON)
    for format, by_rows in itertools.product(formats, (False, True)[: 1 + serves]):
        recipe = TOKENS[format] if serves else None
        entrants[_name(format, recipe, by_rows)] = entrant(format, scan, recipe, by_rows)
    return Job(inputs, entrants, tolerance=0.6)


def prefill(tokens: int = 2048) -> Job:
    """One prompt through the unrolled layers, with attention in bf16."""

    def inputs() -> tuple[Any, ...]:
        params, x = models.inputs(SIZES._replace(length=tokens), LAYERS)
        return models.unstacked(jax.tree.map(lambda w: w.astype(x.dtype), params)), x

    def model(dot: models.Function) -> Any:
        block = functools.partial(models.block, head=SIZES.head, dot=dot)
        return functools.partial(models.through_layers, layer=block)

    def prepare(format: str, by_rows: bool, params: Any, x: jax.Array) -> tuple[Any, ...]:
        held = _held(params, by_rows)
        return mxfp.quantize_params(model(_DOTS[by_rows]), held, x, format=format), x

    entrants = {
        "bf16": Entrant(model(jnp.matmul)),
        "qwix's fp8": Entrant(model(peers.qwix_serving_dot), lambda w, x: (_for_qwix(w), x)),
    }
    for (format, recipe), by_rows in itertools.product(TOKENS.items(), (False, True)):
        entrants[_name(format, recipe, by_rows)] = Entrant(
            mxfp.quantize_fn(model(_DOTS[by_rows]), recipe),
            functools.partial(prepare, format, by_rows),
        )
    return Job(inputs, entrants, tolerance=0.6)


def latent(heads: int, batch: int = 16, keys: int = 16384) -> Job:
    """One step of attention over DeepSeek-V3's latents, of which 512 channels are the values."""

    def inputs() -> tuple[jax.Array, jax.Array]:
        return random(0, batch, 1, heads, 576), random(1, batch, keys, 1, 576)

    def plain(q: jax.Array, latents: jax.Array) -> jax.Array:
        scores = jnp.einsum("btnh,bsh->btns", q, latents[:, :, 0], preferred_element_type=float)
        weights = jax.nn.softmax(scores * 576**-0.5).astype(q.dtype)
        return jnp.einsum("btns,bsh->btnh", weights, latents[:, :, 0])[..., :512]

    def prepare(q: jax.Array, latents: jax.Array) -> tuple[Any, ...]:
        cache = KVCache.create(*latents.shape, value_dim=512, values_in_keys=True)
        return q, cache.append(latents, None)

    entrants = {"bf16, in XLA": Entrant(plain)}
    for backend in "hopper", "tiled":
        attend = functools.partial(cached_attention, query_format=None, backend=backend)
        entrants[f"**`fp8`, on `{backend}`**"] = Entrant(attend, prepare)
    return Job(inputs, entrants, tolerance=0.1)


_on_ampere = functools.partial(
    job, ("mxfp4", "nvfp4", "int4", "fp8", "int8"), scan=True, backend="ampere"
)
JOBS = {
    "decode": job,
    "decode-read": functools.partial(job, ("mxfp4",), is_read=True),
    "decode-32": functools.partial(job, ("mxfp4",), batch=32),
    "decode-scan": functools.partial(job, ("mxfp4",), scan=True),
    "decode-float32": functools.partial(job, ("mxfp4",), dtype=jnp.float32),
    "decode-integers": functools.partial(job, ("int4", "int8"), scan=True),
    "decode-ampere": _on_ampere,
    "decode-ampere-16": functools.partial(_on_ampere, batch=16),
    "serve-128": functools.partial(job, batch=128, prompt=256, serves=True),
    "serve-512": functools.partial(job, batch=512, prompt=128, serves=True),
    "serve-prefill": prefill,
    "decode-latent-16": functools.partial(latent, 16),
    "decode-latent-128": functools.partial(latent, 128),
}
