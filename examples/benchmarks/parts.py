"""Parts of a training step: the head with its loss, and the gradients of adapters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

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


def _adapted_block(params: Any, x: jax.Array) -> jax.Array:
    """Each matrix of the block is a tuple of itself and its adapter's two."""

    def dot(x: jax.Array, weights: Any) -> jax.Array:
        w, a, b = weights
        return x @ w + x @ a @ b

    frozen, adapters = params
    joined = frozen | {name: (frozen[name], *pair) for name, pair in adapters.items()}
    return models.block(joined, x, ADAPTED.head, dot)


def _adapted_loss(frozen: Any, adapters: Any, x: jax.Array) -> jax.Array:
    is_unrolled = isinstance(frozen, list)
    params: Any = list(zip(frozen, adapters, strict=True)) if is_unrolled else (frozen, adapters)
    return jnp.square(models.through_layers(params, x, _adapted_block).astype(jnp.float32)).mean()


def qlora() -> Job:
    """The weights are values that MXFP4 and NVFP4 both hold, so every entrant has one model."""

    def inputs() -> tuple[Any, ...]:
        blocks, x = models.inputs(ADAPTED, LAYERS)
        shapes = {name: w.shape for name, w in blocks.items() if w.ndim == 3}
        adapters = {
            name: (random(i, LAYERS, k, RANK) * k**-0.5, random(-i, LAYERS, RANK, n) * 0.01)
            for i, (name, (_, k, n)) in enumerate(shapes.items(), 1)
        }
        return jax.tree.map(lambda w: w.astype(x.dtype), blocks), adapters, x

    def entrant(scan: bool, format: str | None = None, recipe: str | None = None) -> Entrant:
        def prepare(frozen: Any, adapters: Any, x: jax.Array) -> tuple[Any, ...]:
            if not scan:
                layers = range(LAYERS)
                frozen, adapters = (
                    [jax.tree.map(lambda w, i=i: w[i], tree) for i in layers]
                    for tree in (frozen, adapters)
                )
            if format:
                frozen = mxfp.quantize_params(_adapted_loss, frozen, adapters, x, format=format)
            return frozen, adapters, x

        loss = mxfp.quantize_fn(_adapted_loss, recipe) if format else _adapted_loss
        return Entrant(jax.grad(loss, 1), prepare)

    forms = {"unrolled": False, "scanned": True}
    entrants = {f"bf16, {form}": entrant(scan) for form, scan in forms.items()}
    for format, recipe in (("nvfp4", None), ("mxfp4", "mxfp8")):
        for form, scan in forms.items():
            entrants[f"**`{format}`** by `{recipe}`, {form}"] = entrant(scan, format, recipe)
    return Job(inputs, entrants, tolerance=0.7, tokens=ADAPTED.batch * ADAPTED.length)


JOBS = {
    "head": functools.partial(head, spread=1),
    "head-trained": functools.partial(head, spread=3),
    "qlora": qlora,
}
