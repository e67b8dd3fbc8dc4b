"""Parts of a training step: the head with its loss, the optimizer, and adapters' gradients."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import mxfp
from examples.benchmarks import models, peers, steps
from examples.benchmarks.harness import random
from examples.benchmarks.stopwatch import Entrant, Job

TOKENS, WIDTH, WORDS = 8192, 2048, 128256
ADAPTED, LAYERS, RANK = models.LLAMA_8B._replace(batch=2, length=2048), 4, 16


def head(spread: float) -> Job:
    """With both gradients. `spread` is the logits' standard deviation, which grows in training."""

    def inputs() -> tuple[jax.Array, ...]:
        labels = jax.random.randint(jax.random.key(2), (TOKENS,), 0, WORDS)
        return random(0, TOKENS, WIDTH), random(1, WORDS, WIDTH) * (spread * WIDTH**-0.5), labels

    def entrant(losses: models.Function, **options: Any) -> Entrant:
        return Entrant(jax.value_and_grad(lambda *xs: losses(*xs, **options).mean(), (0, 1)))

    entrants = {
        "bf16": entrant(steps.head_losses),
        "qwix's fp8": entrant(steps.head_losses, dot=peers.qwix_training_dot),
        "**`None`**": entrant(mxfp.linear_cross_entropy, recipe=None),
        **{f"**`{r}`**": entrant(mxfp.linear_cross_entropy, recipe=r) for r in steps.RECIPES},
    }
    return Job(inputs, entrants, tolerance=0.1, tokens=TOKENS)


def optimizer(matrices: int = 24) -> Job:
    """A step of AdamW: optax's on float32 weights, and ours on bf16 ones."""

    def inputs() -> tuple[Any, ...]:
        return tuple(list(random(i, matrices, WIDTH, 4 * WIDTH)) for i in range(2))

    def entrant(adamw: Any, dtype: Any) -> Entrant:
        transformation = adamw(1e-2, weight_decay=steps.DECAY)

        def prepare(*arrays: Any) -> tuple[Any, ...]:
            gradients, params = jax.tree.map(lambda x: x.astype(dtype), arrays)
            return gradients, (params, transformation.init(params))

        def step(gradients: Any, state: Any) -> tuple[jax.Array, Any]:
            updates, moments = transformation.update(gradients, state[1], state[0])
            params = optax.apply_updates(state[0], updates)
            return params[0][0], (params, moments)

        return Entrant(step, prepare, carries=True)

    entrants = {
        "optax, float32": entrant(optax.adamw, jnp.float32),
        "**ours**, bf16": entrant(mxfp.optim.adamw, jnp.bfloat16),
    }
    return Job(inputs, entrants, tolerance=0.005)


def _adapted_block(frozen_dot: models.Function, params: Any, x: jax.Array) -> jax.Array:
    """Each matrix of the block is a tuple of itself and its adapter's two."""

    def dot(x: jax.Array, weights: Any) -> jax.Array:
        w, a, b = weights
        return frozen_dot(x, w) + x @ a @ b

    frozen, adapters = params
    joined = frozen | {name: (frozen[name], *pair) for name, pair in adapters.items()}
    return models.block(joined, x, ADAPTED.head, dot)


def _unstacked(stacks: Any) -> list[Any]:
    return [jax.tree.map(operator.itemgetter(i), stacks) for i in range(LAYERS)]


def _adapted_loss(
    frozen: Any, adapters: Any, x: jax.Array, dot: models.Function = jnp.matmul
) -> jax.Array:
    """The adapters are in stacks. So are the frozen weights, unless they are to be unrolled."""
    params: Any = frozen, adapters
    if isinstance(frozen, list):
        params = list(zip(frozen, _unstacked(adapters), strict=True))
    y = models.through_layers(params, x, functools.partial(_adapted_block, dot))
    return jnp.square(y.astype(jnp.float32)).mean()


def qlora(format: str, recipe: str | None) -> Job:
    """bf16 and qwix get the values that the packed weights stand for."""

    def inputs() -> tuple[Any, ...]:
        blocks, x = models.inputs(ADAPTED, LAYERS)
        blocks = jax.tree.map(lambda w: w.astype(x.dtype), blocks)
        shapes = {name: w.shape for name, w in blocks.items() if w.ndim == 3}
        adapters = {
            name: (random(i, LAYERS, k, RANK) * k**-0.5, random(-i, LAYERS, RANK, n) * 0.01)
            for i, (name, (_, k, n)) in enumerate(shapes.items(), 1)
        }
        return mxfp.quantize_params(_adapted_loss, blocks, adapters, x, format=format), adapters, x

    def entrant(scan: bool, packed: bool) -> Entrant:
        def prepare(frozen: Any, adapters: Any, x: jax.Array) -> tuple[Any, ...]:
            if not packed:
                frozen = frozen | {name: frozen[name].dequantize() for name in adapters}
            return frozen if scan else _unstacked(frozen), adapters, x

        loss = mxfp.quantize_fn(_adapted_loss, recipe) if packed else _adapted_loss
        return Entrant(jax.grad(loss, 1), prepare)

    entrants = {
        f"{who}, {form}": entrant(form == "scanned", packed=who != "bf16")
        for who in ("bf16", f"**`{format}` with `{recipe}`**")
        for form in ("unrolled", "scanned")
    }
    if recipe:
        peer = jax.grad(functools.partial(_adapted_loss, dot=peers.qwix_training_dot), 1)
        entrants["qwix's fp8"] = entrants["bf16, unrolled"]._replace(fn=peer)
    return Job(inputs, entrants, 0.25 if recipe else 0.05, tokens=ADAPTED.batch * ADAPTED.length)


JOBS = {
    "head": functools.partial(head, spread=1),
    "head-trained": functools.partial(head, spread=3),
    "optimizer": optimizer,
    "qlora-nvfp4": functools.partial(qlora, "nvfp4", None),
    "qlora-mxfp4": functools.partial(qlora, "mxfp4", "mxfp8"),
}
