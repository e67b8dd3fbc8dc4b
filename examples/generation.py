"""Generates tokens from a batch of prompts, for any NNX model with `mxfp.attention`'s layers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


class Decoder(Protocol):
    def init_caches(self, batch: int, capacity: int) -> None: ...

    def next_logits(self, tokens: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        """Appends `tokens` [B, T] to the caches, and gives [B, words] for what follows."""


class Sampler(NamedTuple):
    """Draws among the `top_k` likeliest tokens, or all. A temperature of 0 takes the likeliest."""

    temperature: float = 0
    top_k: int | None = None

    def __call__(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        if not self.temperature:
            return logits.argmax(axis=1)
        if self.top_k is None or self.top_k >= logits.shape[1]:
            return jax.random.categorical(key, logits / self.temperature)
        logits, tokens = jax.lax.top_k(logits, self.top_k)
        choice = jax.random.categorical(key, logits / self.temperature)
        return jnp.take_along_axis(tokens, choice[:, None], axis=1)[:, 0]


GREEDY = Sampler()
# For one token, XLA would run the narrow dots of k and v as slow sums. Without that pass, it would
# join their weights to q's, and so copy all three at every step.
_KEEP_DOTS = {
    "xla_disable_hlo_passes": "dot-strength-reduction",
    "xla_gpu_dot_merger_threshold_mb": 0,
}


class _State(NamedTuple):
    caches: Any
    key: jax.Array
    last: jax.Array


@jax.jit(static_argnums=(0, 1, 2))
def _empty_caches(graphdef: Any, batch: int, capacity: int, *states: Any) -> tuple[Any, Any]:
    """And the graph that has them. Outside `jit`, a large model takes half a second for this."""
    model = nnx.merge(graphdef, *states, copy=True)
    model.init_caches(batch, capacity)
    return nnx.graphdef(model), nnx.state(model, nnx.Cache)


@jax.jit(static_argnums=(0, 1), donate_argnames="caches")
def _step(
    graphdef: Any,
    sampler: Sampler,
    weights: Any,
    caches: Any,
    key: jax.Array,
    tokens: jax.Array,
    lengths: jax.Array | None = None,
) -> tuple[_State, jax.Array]:
    model = nnx.merge(graphdef, caches, weights, copy=True)
    key, draw = jax.random.split(key)
    drawn = sampler(draw, model.next_logits(tokens, lengths))
    return _State(nnx.state(model, nnx.Cache), key, drawn[:, None]), drawn


@jax.jit(static_argnums=(0, 1, 2), donate_argnames="state", compiler_options=_KEEP_DOTS)
def _steps(
    graphdef: Any, sampler: Sampler, count: int, weights: Any, state: _State
) -> tuple[_State, jax.Array]:
    return jax.lax.scan(lambda x, _: _step(graphdef, sampler, weights, *x), state, length=count)


def stream(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    count: int,
    sampler: Sampler = GREEDY,
    seed: int = 0,
    chunk: int = 8,
) -> Iterator[np.ndarray]:
    """Yields `count` times the next token of every prompt, which may differ in length.

    Each call to the device makes `chunk` tokens, because passing a model's arrays can take the host
    longer than a step takes the GPU. The caches are donated, and so updated in place.
    """
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    padded = [[*prompt, *[0] * (lengths.max() - len(prompt))] for prompt in prompts]
    capacity = int(lengths.max()) + chunk * math.ceil((count - 1) / chunk)
    graphdef, caches, weights = nnx.split(model, nnx.Cache, ...)
    graphdef, caches = _empty_caches(graphdef, len(prompts), capacity, caches, weights)
    key, tokens = jax.random.key(seed), jnp.array(padded)
    state, first = _step(graphdef, sampler, weights, caches, key, tokens, lengths)
    ready = first[None]
    while count > len(ready):
        # The device starts on the next chunk while the host hands this one out.
        state, upcoming = _steps(graphdef, sampler, chunk, weights, state)
        yield from np.asarray(ready)
        ready, count = upcoming, count - len(ready)
    yield from np.asarray(ready)[:count]
