"""Serves a queue of prompts by continuous batching, for a model that decodes from pages."""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mxfp.attention import PagedBatch

if __package__:
    from . import generation
else:  # It lies beside a script or a notebook.
    import generation


class PagedDecoder(Protocol):
    def init_pages(self, count: int, page_size: int) -> None: ...

    def paged_logits(self, tokens: jax.Array, batch: PagedBatch) -> jax.Array:
        """Writes all the rows' `tokens` [T] to the pages, and gives [B, words] for what follows."""


@dataclasses.dataclass
class _Request:
    number: int
    pages: list[int]
    pending: list[int]  # The tokens that are not in its pages yet.
    held: int = 0
    answer: list[int] = dataclasses.field(default_factory=list)


@jax.jit(static_argnums=(0, 1, 2))
def _empty_pools(graphdef: Any, count: int, page_size: int, *states: Any) -> tuple[Any, Any]:
    model = nnx.merge(graphdef, *states, copy=True)
    model.init_pages(count, page_size)
    return nnx.graphdef(model), nnx.state(model, nnx.Cache)


@jax.jit(static_argnums=(0, 1, 2), donate_argnames="pools")
def _steps(
    graphdef: Any, sampler: Any, count: int, weights: Any, pools: Any, key: jax.Array, *inputs: Any
) -> tuple[Any, jax.Array, jax.Array]:
    """Several steps need rows of one token each, since what one draws is the next one's input."""

    def step(state: Any, _: None) -> tuple[Any, jax.Array]:
        pools, key, tokens, batch = state
        model, (key, draw) = nnx.merge(graphdef, pools, weights, copy=True), jax.random.split(key)
        drawn = sampler(draw, model.paged_logits(tokens, batch))
        batch = batch._replace(lengths=batch.lengths + jnp.diff(batch.query_starts))
        return (nnx.state(model, nnx.Cache), key, tokens.at[: len(drawn)].set(drawn), batch), drawn

    state, drawn = jax.lax.scan(step, (pools, key, *inputs), length=count)
    return *state[:2], drawn


def _pack(running: list[_Request], rows: int, width: int, room: int) -> tuple[Any, PagedBatch]:
    """Takes up to `room` pending tokens. Older requests come first, and so those that decode."""
    tokens, table = np.zeros(room, np.int32), np.zeros((rows, width), np.int32)
    lengths, starts = np.zeros(rows, np.int32), np.zeros(rows + 1, np.int32)
    for row, request in enumerate(running):
        count = min(len(request.pending), room - starts[row])
        starts[row + 1 :] = starts[row] + count
        tokens[starts[row] : starts[row + 1]] = request.pending[:count]
        request.pending, request.held = request.pending[count:], request.held + count
        table[row, : len(request.pages)], lengths[row] = request.pages, request.held
    return tokens, PagedBatch(table, lengths, starts)


def serve(
    model: PagedDecoder,
    prompts: Sequence[Sequence[int]],
    count: int,
    end_of_text: Collection[int] = (),
    sampler: generation.Sampler = generation.GREEDY,
    seed: int = 0,
    *,
    rows: int = 128,
    pages: int | None = None,
    page_size: int = 16,
    step_tokens: int = 512,
    chunk: int = 8,
) -> Iterator[tuple[int, list[int]]]:
    """Yields each prompt's number and answer, which has `count` tokens or stops at `end_of_text`.

    A request starts once there is a row for it, and pages for all that it may need. By default
    there are pages for every row. While a prompt is being read, a step takes `step_tokens` tokens
    of all the rows. Otherwise each call to the device makes `chunk` tokens for every row.
    """
    if min(count, rows, page_size, chunk, *map(len, prompts)) < 1:
        raise ValueError("Each prompt needs a token, and count, rows, page_size and chunk need 1.")
    needs = [math.ceil((len(prompt) + count + chunk - 2) / page_size) for prompt in prompts]
    rows, width = min(rows, max(len(prompts), 1)), max(needs, default=1)
    step_tokens = max(rows, min(step_tokens, sum(map(len, prompts))))
    free = list(range(rows * width if pages is None else pages))
    if width > len(free):
        raise ValueError(
            f"Prompt {needs.index(width)} and its answer need {width} pages, but there are only "
            f"{len(free)}. Pass more pages, or a lower count."
        )
    graphdef, pools, weights = nnx.split(model, nnx.Cache, ...)
    graphdef, pools = _empty_pools(graphdef, len(free), page_size, pools, weights)
    waiting, running, key = collections.deque(range(len(prompts))), [], jax.random.key(seed)
    while waiting or running:
        while waiting and len(running) < rows and needs[waiting[0]] <= len(free):
            number = waiting.popleft()
            own = [free.pop() for _ in range(needs[number])]
            running.append(_Request(number, own, list(prompts[number])))
        decodes = all(len(request.pending) == 1 for request in running)
        steps, room = (chunk, rows) if decodes else (1, step_tokens)
        inputs = _pack(running, rows, width, room)
        pools, key, drawn = _steps(graphdef, sampler, steps, weights, pools, key, *inputs)
        for request, tokens in zip(running.copy(), np.asarray(drawn).T.tolist(), strict=False):
            if request.pending:  # More of its prompt is to come.
                continue
            request.pending, request.held = tokens[-1:], request.held + steps - 1
            for token in tokens:
                request.answer.append(generation.checked(token, request.number))
                if token in end_of_text or len(request.answer) == count:
                    running.remove(request)
                    free += request.pages
                    yield request.number, request.answer
                    break
