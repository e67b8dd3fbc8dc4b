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
    """Draws among the `top_k` likeliest tokens, and of those, the fewest that weigh `top_p`.

    A temperature of 0 takes the likeliest. A row whose logits are no distribution gives -1.
    """

    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1

    def __call__(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        is_valid = (logits < jnp.inf).all(axis=1) & (logits > -jnp.inf).any(axis=1)
        return jnp.where(is_valid, self._draw(key, logits), -1)

    def _draw(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        if not self.temperature:
            return logits.argmax(axis=1)
        logits, count = logits / self.temperature, min(self.top_k or math.inf, logits.shape[1])
        if count == logits.shape[1] and self.top_p >= 1:
            return jax.random.categorical(key, logits)
        logits, tokens = jax.lax.top_k(logits, count)
        if self.top_p < 1:
            shares = jax.nn.softmax(logits)
            logits = jnp.where(shares.cumsum(axis=1) - shares <= self.top_p, logits, -jnp.inf)
        choice = jax.random.categorical(key, logits)
        return jnp.take_along_axis(tokens, choice[:, None], axis=1)[:, 0]


def checked(token: int, prompt: int) -> int:
    if token < 0:
        raise FloatingPointError(
            f"The logits after prompt {prompt} are not finite, so no token can be drawn. Check the "
            "weights, and that the sequence fits its cache."
        )
    return token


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


def _read(drawn: jax.Array, count: int | None = None) -> Iterator[np.ndarray]:
    for tokens in np.asarray(drawn)[:count]:
        checked(tokens.min(), tokens.argmin())
        yield tokens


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
        yield from _read(ready)
        ready, count = upcoming, count - len(ready)
    yield from _read(ready, count)
