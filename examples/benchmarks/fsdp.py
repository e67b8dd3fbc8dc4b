"""FSDP training of Llama 8B blocks on one GPU that poses as one of eight.

Collectives move nothing, so this shows one device's time, and not that of its communication. What
a device gathers is garbage, so results are not checked here: the tests do that on CPU meshes.
"""

import argparse
import concurrent.futures
import functools
import importlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

# Autotuning would wait for the seven GPUs that are not there.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_shard_autotuning=false"

import jax
import jax.numpy as jnp
from jax import P
from jax.sharding import AxisType

import mxfp
from examples.benchmarks import models, programs, table
from examples.benchmarks.stopwatch import steady_seconds

DEVICES, LAYERS = 8, 4
SIZES = models.LLAMA_8B._replace(batch=DEVICES)


def block(params: models.Params, x: jax.Array, kind: AxisType) -> jax.Array:
    def attend(*operands: jax.Array, **options: Any) -> jax.Array:
        on_a_device = functools.partial(models.attention, **options)
        specs: Any = {"in_specs": P("fsdp"), "out_specs": P("fsdp")}
        return jax.shard_map(on_a_device, **specs, check_vma=False)(*operands)

    dot = functools.partial(jnp.dot, out_sharding=P("fsdp") if kind == AxisType.Explicit else None)
    x = models.block(params, x, SIZES.head, dot, attend)
    return jax.lax.with_sharding_constraint(x, P("fsdp")) if kind == AxisType.Auto else x


def compile_steps(
    recipes: list[str], kind: AxisType, remat: bool, scan: bool
) -> tuple[Callable[[], Any], dict[str, jax.stages.Compiled]]:
    """What makes the inputs, and the gradient in bf16 and in each recipe."""

    def make() -> tuple[Any, jax.Array]:
        params, x = models.inputs(SIZES, LAYERS)
        return params if scan else models.unstacked(params), x

    def plain(params: Any, x: jax.Array) -> jax.Array:
        y = models.through_layers(params, x, functools.partial(block, kind=kind), remat)
        return jnp.square(y.astype(jnp.float32)).mean()

    matrix, form = (P(None, "fsdp"), "scanned") if scan else (P("fsdp"), "unrolled")
    weights = jax.tree.map(
        lambda w: matrix if w.ndim > len(matrix) else P(), jax.eval_shape(make)[0]
    )
    losses = {"bf16": plain} | {f"**`{r}`**": mxfp.quantize_fn(plain, r) for r in recipes}
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("fsdp",), (kind,))):
        inputs = jax.jit(make, out_shardings=(weights, P("fsdp"))).lower().compile()
        steps = {who: jax.jit(jax.grad(fn), out_shardings=weights) for who, fn in losses.items()}
        return inputs, {
            f"{who}, {form}": step.lower(*inputs.out_info).compile() for who, step in steps.items()
        }


def rows(forms: list[tuple[Callable[[], Any], dict[str, Any]]]) -> Iterator[list[str]]:
    """Each step of the unrolled and the scanned form, beside the faster one in bf16."""
    calls = {}
    for inputs, steps in forms:
        arguments = inputs()
        calls |= {who: functools.partial(step, *arguments) for who, step in steps.items()}
    times = dict(zip(calls, steady_seconds(list(calls.values())), strict=True))
    gathered = {who: programs.bytes_moved(call.func, ["all-gather"]) for who, call in calls.items()}
    best = min((who for who in times if who.startswith("bf16")), key=times.get)
    least = min(size for who, size in gathered.items() if who.startswith("bf16"))
    for who, call in calls.items():
        cells = [f"{times[who] * 1e3:.1f}", f"{times[best] / times[who]:.2f}"]
        cells += [f"{gathered[who] / 1e9:.2f}", f"{gathered[who] / least:.2f}"]
        yield [who, *cells, f"{call.func.memory_analysis().temp_size_in_bytes / 1e9:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.benchmarks.fsdp", description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["mxfp8", "fp8"], choices=mxfp.RECIPES)
    recipes = parser.parse_args().recipes
    jax.config.update("jax_mock_gpu_topology", f"{DEVICES}x1x1")
    if jax.default_backend() != "gpu":
        parser.error(f"it needs a GPU, but found {jax.devices()[0].device_kind}")
    # This import sets environment variables, which would race with another thread starting ptxas.
    importlib.import_module("jax.experimental.mosaic.gpu")
    cases = list(itertools.product((AxisType.Auto, AxisType.Explicit), (False, True)))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = {
            case: [pool.submit(compile_steps, recipes, *case, scan) for scan in (False, True)]
            for case in cases
        }
    header = ("mesh", "who", "ms", "x bf16", "gathered: GB", "of bf16's", "temporaries: GB")
    print(table.markdown(header), table.markdown(["---"] * len(header)), sep="\n")
    for (kind, remat), forms in futures.items():
        for i, cells in enumerate(rows([form.result() for form in forms])):
            print(table.markdown(["" if i else kind.name + remat * ", remat", *cells]), flush=True)


if __name__ == "__main__":
    main()
