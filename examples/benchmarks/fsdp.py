"""FSDP training of Llama 8B blocks on one GPU that poses as one of eight.

Collectives move nothing, so this shows one device's time, and not that of its communication. What
a device gathers is garbage, so results are not checked here: the tests do that on CPU meshes.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import importlib
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

# Autotuning would wait for the seven GPUs that are not there.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_shard_autotuning=false"

import jax
import jax.numpy as jnp
from jax import P
from jax.sharding import AxisType

import mxfp
from examples.benchmarks import peers, table
from examples.benchmarks.harness import ROUNDS
from examples.benchmarks.training import HEAD, LLAMA_8B, QUERIES_A_KEY, ROPE, rms_norm, swiglu

DEVICES, LAYERS, CALLS = 8, 4, 4
MESHES = {"Auto": AxisType.Auto, "Explicit": AxisType.Explicit, "one device": None}
Params = dict[str, jax.Array]


def block(params: Params, x: jax.Array, kind: AxisType | None) -> jax.Array:
    params = jax.tree.map(lambda w: w.astype(x.dtype), params)
    dot = functools.partial(jnp.dot, out_sharding=P("fsdp") if kind == AxisType.Explicit else None)
    attend: Callable[..., jax.Array] = functools.partial(peers.attention, is_causal=True)
    if kind is not None:
        attend = jax.shard_map(attend, in_specs=P("fsdp"), out_specs=P("fsdp"), check_vma=False)
    normed = rms_norm(x, params["attention_norm"])
    q, k, v = (dot(normed, params[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    x += dot(attend(ROPE(q), ROPE(k), v).reshape(x.shape), params["out"])
    x += swiglu(params, rms_norm(x, params["mlp_norm"]), dot)
    return jax.lax.with_sharding_constraint(x, P("fsdp")) if kind == AxisType.Auto else x


def loss(params: Params, x: jax.Array, kind: AxisType | None) -> jax.Array:
    layer = jax.checkpoint(lambda x, params: (block(params, x, kind), None), prevent_cse=False)
    return jnp.square(jax.lax.scan(layer, x, params)[0].astype(jnp.float32)).mean()


def inputs(sizes: tuple[int, int, int], batch: int) -> tuple[Params, jax.Array]:
    tokens, hidden, width = sizes
    narrow = width // QUERIES_A_KEY
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    shapes |= {
        "q": (width, width),
        "k": (width, narrow),
        "v": (width, narrow),
        "out": (width, width),
    }
    keys = iter(jax.random.split(jax.random.key(0), len(shapes) + 1))
    params = {
        n: jax.random.normal(next(keys), (LAYERS, *s)) * s[0] ** -0.5 for n, s in shapes.items()
    }
    params |= dict.fromkeys(("attention_norm", "mlp_norm"), jnp.ones((LAYERS, width)))
    return params, jax.random.normal(next(keys), (batch, tokens, width)).astype(jnp.bfloat16)


def compiled_steps(
    kind: AxisType | None, recipes: list[str], sizes: tuple[int, int, int]
) -> dict[str, Callable[[], Any]]:
    """The gradient in bf16 and in each recipe, with its inputs."""
    mesh = kind and jax.sharding.Mesh(jax.devices(), ("fsdp",), (kind,))
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        make = functools.partial(inputs, sizes, DEVICES if mesh else 1)
        weights = jax.tree.map(
            lambda w: P(None, "fsdp") if w.ndim == 3 else P(), jax.eval_shape(make)[0]
        )
        arguments = jax.jit(make, out_shardings=(weights, P("fsdp")) if mesh else None)()
        plain = functools.partial(loss, kind=kind)
        models = {"bf16": plain} | {recipe: mxfp.quantize_fn(plain, recipe) for recipe in recipes}
        steps = {
            name: jax.jit(jax.grad(model), out_shardings=weights if mesh else None)
            for name, model in models.items()
        }
        return {
            name: functools.partial(step.lower(*arguments).compile(), *arguments)
            for name, step in steps.items()
        }


def seconds(step: Callable[[], Any]) -> float:
    jax.block_until_ready(step())
    start = time.perf_counter()
    for _ in range(CALLS):
        jax.block_until_ready(step())
    return (time.perf_counter() - start) / CALLS


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.benchmarks.fsdp", description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["mxfp8", "fp8"], choices=mxfp.RECIPES)
    recipes = parser.parse_args().recipes
    jax.config.update("jax_mock_gpu_topology", f"{DEVICES}x1x1")
    if jax.default_backend() != "gpu":
        parser.error(f"it needs a GPU, but found {jax.devices()[0].device_kind}")
    # This import sets environment variables, which would race with another thread starting ptxas.
    importlib.import_module("jax.experimental.mosaic.gpu")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        groups = list(
            pool.map(lambda kind: compiled_steps(kind, recipes, LLAMA_8B), MESHES.values())
        )
    print(table.markdown(["mesh", "bf16: ms", *(f"`{recipe}`: x bf16" for recipe in recipes)]))
    print(table.markdown(["---"] * (2 + len(recipes))))
    rounds = [[list(map(seconds, steps.values())) for steps in groups] for _ in range(ROUNDS)]
    for name, samples in zip(MESHES, zip(*rounds, strict=True), strict=True):
        plain, *others = map(statistics.median, zip(*samples, strict=True))
        print(table.markdown([name, f"{plain * 1e3:.1f}", *(f"{plain / t:.2f}" for t in others)]))


if __name__ == "__main__":
    main()
