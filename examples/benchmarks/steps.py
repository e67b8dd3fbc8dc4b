"""Complete training steps of a Llama: the embedding, the blocks, the head, the loss and AdamW.

The weights are float32, the compute is bf16, and the head is the embedding. A lean step has our
loss and our optimizer, with which the weights are bf16.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import mxfp
from examples.benchmarks import models, peers, torch_peers
from examples.benchmarks.stopwatch import Entrant, Job, Result, time_training

RECIPES = ("mxfp8", "fp8")
DECAY, LARGEST_NORM = 0.1, 1.0


class Model(NamedTuple):
    sizes: models.Sizes
    layers: int
    words: int
    remat: bool = False
    rate: float = 1e-5  # So low that the loss falls smoothly, and entrants can be compared by it.


def inputs(model: Model) -> tuple[dict[str, Any], jax.Array]:
    """The weights, with the blocks' in a stack, and tokens [batch, length + 1]."""
    sizes, keys = model.sizes, jax.random.split(jax.random.key(1))
    params = {
        "embedding": 0.02 * jax.random.normal(keys[0], (model.words, sizes.width)),
        "blocks": models.inputs(sizes, model.layers)[0],
        "norm": jnp.ones(sizes.width),
    }
    return params, jax.random.randint(keys[1], (sizes.batch, sizes.length + 1), 0, model.words)


def _hidden(params: Any, tokens: jax.Array, model: Model, dot: models.Function) -> jax.Array:
    x = params["embedding"][tokens].astype(jnp.bfloat16)
    block = functools.partial(models.block, head=model.sizes.head, dot=dot)
    x = models.through_layers(params["blocks"], x, block, model.remat)
    return models.rms_norm(x, params["norm"].astype(x.dtype))


def head_losses(
    x: jax.Array, table: jax.Array, labels: jax.Array, dot: models.Function = jnp.dot
) -> jax.Array:
    logits = dot(x, table.astype(x.dtype).T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def loss(params: Any, tokens: jax.Array, model: Model, dot: models.Function = jnp.dot) -> jax.Array:
    x = _hidden(params, tokens[:, :-1], model, dot)
    return head_losses(x, params["embedding"], tokens[:, 1:], dot).mean()


def lean_loss(params: Any, tokens: jax.Array, model: Model, recipe: str) -> jax.Array:
    hidden = mxfp.quantize_fn(functools.partial(_hidden, model=model, dot=jnp.dot), recipe)
    x, labels = hidden(params, tokens[:, :-1]), tokens[:, 1:]
    return mxfp.linear_cross_entropy(x, params["embedding"], labels, recipe=recipe).mean()


def _remainder(master: jax.Array, zeros: jax.Array) -> jax.Array:
    """The 8 bits after bf16's, so that a lean step starts from the same weights as the others."""
    return (master.view(jnp.int32) >> 8).astype(jnp.int8) if zeros.dtype == jnp.int8 else zeros


def _entrant(loss: models.Function, rate: float, scan: bool, lean: bool = False) -> Entrant:
    adamw = mxfp.optim.adamw if lean else optax.adamw
    optimizer = optax.chain(
        optax.clip_by_global_norm(LARGEST_NORM), adamw(rate, weight_decay=DECAY)
    )

    def prepare(params: Any, tokens: jax.Array) -> tuple[Any, ...]:
        params = params if scan else params | {"blocks": models.unstacked(params["blocks"])}
        if not lean:
            return tokens, (params, optimizer.init(params))
        narrow = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
        clipping, state = optimizer.init(narrow)
        remainders = jax.tree.map(_remainder, params, state.remainders)
        return tokens, (narrow, (clipping, state._replace(remainders=remainders)))

    def step(tokens: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        params, moments = state
        value, gradients = jax.value_and_grad(loss)(params, tokens)
        updates, moments = optimizer.update(gradients, moments, params)
        return value, (optax.apply_updates(params, updates), moments)

    return Entrant(step, prepare, carries=True)


def _torch_script(model: Model, float8: bool) -> Callable[[], Result]:
    # JAX only draws the inputs here, and with this allocator it gives their memory back.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    import torch

    from examples.benchmarks import torch_llama

    make_inputs = jax.jit(functools.partial(inputs, model)).lower().compile()
    compile_seconds = torch_llama.compile_parts(model, float8)

    def measure() -> Result:
        step = torch_llama.trainer(model, float8, *jax.tree.map(torch.from_dlpack, make_inputs()))
        torch.cuda.reset_peak_memory_stats()
        result = time_training(lambda: torch_peers.Step(step()))
        peak = torch.cuda.max_memory_allocated()
        return result._replace(peak_bytes=peak, compile_seconds=compile_seconds)

    return measure


def job(model: Model) -> Job:
    plain = functools.partial(loss, model=model)
    losses = {"bf16": plain} | {f"**`{r}`**": mxfp.quantize_fn(plain, r) for r in RECIPES}
    entrants = {
        f"{who}, {form}": _entrant(fn, model.rate, scan=form == "scanned")
        for who, fn in losses.items()
        for form in ("unrolled", "scanned")
    }
    for recipe in RECIPES:
        lean = functools.partial(lean_loss, model=model, recipe=recipe)
        entrants[f"**`{recipe}`**, lean"] = _entrant(lean, model.rate, scan=False, lean=True)
    by_qwix = functools.partial(plain, dot=peers.qwix_training_dot)
    entrants["qwix's fp8, unrolled"] = _entrant(by_qwix, model.rate, scan=False)
    scripts = {
        who: functools.partial(_torch_script, model, float8=package == "torchao")
        for who, package in {"bf16, PyTorch": "torch", "torchao's fp8": "torchao"}.items()
        if torch_peers.can_run(package)
    }
    tokens = model.sizes.batch * model.sizes.length
    make_inputs = functools.partial(inputs, model)
    return Job(make_inputs, entrants, 0.15, scripts=scripts, trains=True, tokens=tokens)


MODELS = {
    "train-8b": Model(models.LLAMA_8B, layers=6, words=32768),
    "train-8b-remat": Model(models.LLAMA_8B, layers=6, words=32768, remat=True),
    "train-1b": Model(models.LLAMA_1B, layers=16, words=128256),
    "train-124m": Model(models.SMALL, layers=12, words=50304, rate=3e-5),
}
JOBS = {name: functools.partial(job, model) for name, model in MODELS.items()}
