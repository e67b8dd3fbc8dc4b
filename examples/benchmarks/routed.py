"""A whole layer of experts: a router, its choices, the experts, and each token's weighted sum.

The baselines are bf16's best case. They sort and gather as any layer must, but their experts are a
batched dot on even groups, whatever the router chose.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import mxfp
from examples.benchmarks import experts, models, peers, torch_peers
from examples.benchmarks.harness import random
from examples.benchmarks.stopwatch import Entrant, Job

_MATRICES = "gate", "up", "down"


class Sizes(NamedTuple):
    experts: int
    width: int
    hidden: int
    tokens: int
    k: int


def inputs(sizes: Sizes) -> tuple[models.Params, jax.Array]:
    """The router favours some experts, so that their shares vary by about half their mean."""
    params, x, _ = experts.inputs(experts.Sizes(*sizes[:4]))
    favour = 1 + random(5, 1, sizes.experts) / 7
    return params | {
        "router": random(4, sizes.width, sizes.experts) * favour * sizes.width**-0.5
    }, x


def route(k: int, params: models.Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = x @ params["router"]
    _, ids = lax.top_k(lax.stop_gradient(logits), k)
    is_chosen = ids[..., None] == jnp.arange(logits.shape[1])  # Its gradient scatters nothing.
    return ids, jax.nn.softmax(jnp.where(is_chosen, logits[:, None], 0).sum(-1))


@jax.custom_vjp
def _gather(x: jax.Array, indices: jax.Array, inverse: jax.Array) -> jax.Array:
    """The sum of the rows that each row of `indices` names. Its gradient gathers too."""
    return sum(x[rows].astype(jnp.float32) for rows in indices.T).astype(x.dtype)


_gather.defvjp(
    lambda x, indices, inverse: (_gather(x, indices, inverse), (inverse, indices)),
    lambda indices, cotangent: (_gather(cotangent, *indices), None, None),
)


def batched(
    k: int,
    weighs_early: bool,
    params: models.Params,
    x: jax.Array,
    dot: models.Function = jnp.matmul,
) -> jax.Array:
    """If it `weighs_early`, a weight multiplies the activation, and no output is saved."""
    ids, weights = route(k, params, x)
    order = ids.ravel().argsort()[:, None]
    places = order.argsort(axis=0)
    rows = _gather(x, order // k, places.reshape(ids.shape)).reshape(
        params["up"].shape[0], -1, x.shape[1]
    )
    hidden = jax.nn.silu(dot(rows, params["gate"])) * dot(rows, params["up"])
    if weighs_early:
        hidden *= _gather(weights.reshape(-1, 1), order, places).reshape(len(rows), -1, 1)
    rows = dot(hidden, params["down"]).reshape(-1, x.shape[1])
    if weighs_early:
        return _gather(rows, places.reshape(ids.shape), order // k)
    return (_gather(rows, places, order).reshape(*ids.shape, -1) * weights[..., None]).sum(1)


def layer(k: int, recipe: str | None, params: models.Params, x: jax.Array) -> jax.Array:
    return mxfp.quantized_moe(x, *route(k, params, x), *map(params.get, _MATRICES), recipe)


def _with_gradients(model: Callable[..., jax.Array]) -> Callable[..., Any]:
    def step(params: models.Params, x: jax.Array) -> Any:
        y, pullback = jax.vjp(model, params, x)
        return y, pullback(y)

    return step


def _for_qwix(params: models.Params, x: jax.Array) -> tuple[Any, ...]:
    return params | {name: jax.vmap(peers.qwix_rows)(params[name].mT) for name in _MATRICES}, x


def _job(sizes: Sizes, trains: bool, ours: dict[str, tuple[Any, Any]], tolerance: float) -> Job:
    """`ours` has each entrant's recipe, and what prepares its inputs."""

    def step(model: Callable[..., jax.Array], option: Any) -> Callable[..., Any]:
        model = functools.partial(model, sizes.k, option)
        return _with_gradients(model) if trains else model

    entrants = {
        "bf16, even groups": Entrant(step(batched, False), is_comparable=False),
        "bf16, even groups, weighed early": Entrant(step(batched, True), is_comparable=False),
    }
    if trains:
        peer = functools.partial(batched, dot=jax.vmap(peers.qwix_training_dot))
        by_qwix = Entrant(step(peer, True))
    else:
        peer = functools.partial(batched, dot=jax.vmap(peers.qwix_serving_dot))
        by_qwix = Entrant(step(peer, False), _for_qwix)
    entrants["qwix's fp8, even groups"] = by_qwix._replace(is_comparable=False)
    entrants |= {
        who: Entrant(step(layer, recipe), prepare) for who, (recipe, prepare) in ours.items()
    }
    others = {
        "bf16, `torch._grouped_mm`": functools.partial(torch_peers.routed_layer, sizes.k, trains)
    }
    return Job(functools.partial(inputs, sizes), entrants, tolerance, step(layer, None), others)


def training(sizes: Sizes) -> Job:
    return _job(sizes, True, {f"**`{name}`**": (name, None) for name in ("mxfp8", "fp8")}, 0.15)


def _packed(params: models.Params, x: jax.Array) -> tuple[Any, ...]:
    return params | {name: mxfp.quantize(params[name], "mxfp4", axis=1) for name in _MATRICES}, x


def serving(sizes: Sizes) -> Job:
    ours = {"**`mxfp4`**": (None, _packed), "**`mxfp4`, `mxfp8` tokens**": ("mxfp8", _packed)}
    job = _job(sizes, False, ours, 0.1)

    def exact(*given: Any) -> jax.Array:
        params, x = _packed(*given)
        return job.exact(params | {name: params[name].dequantize() for name in _MATRICES}, x)

    return job._replace(exact=exact)


JOBS = {
    "routed-128": functools.partial(training, Sizes(128, 2048, 768, 32768, 8)),
    "routed-128-short": functools.partial(training, Sizes(128, 2048, 768, 8192, 8)),
    "routed-8": functools.partial(training, Sizes(8, 7168, 2048, 16384, 2)),
    "routed-decode": functools.partial(serving, Sizes(32, 2880, 2880, 64, 4)),
    "routed-prefill": functools.partial(serving, Sizes(32, 2880, 2880, 4096, 4)),
}
