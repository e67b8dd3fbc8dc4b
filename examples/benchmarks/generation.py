"""The tokens a second of `examples/llama.py`, on random weights in the shapes of Llama 3 8B."""

import argparse
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx

import mxfp
from examples import generation, llama, serving
from examples.benchmarks import models, peers, runner
from examples.benchmarks.harness import random
from examples.benchmarks.stopwatch import Job, Result
from mxfp.rope import Rope

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": models.LLAMA_8B.width,
    "intermediate_size": models.LLAMA_8B.hidden,
    "num_hidden_layers": 32,
    "num_attention_heads": models.LLAMA_8B.heads,
    "num_key_value_heads": models.LLAMA_8B.key_heads,
    "vocab_size": 128256,
    "rms_norm_eps": models.EPSILON,
    "rope_theta": models.THETA,
}
PROMPT, TOKENS = 128, 513
REQUESTS, REQUEST_PROMPT, REQUEST_TOKENS = 128, 128, 2048
WARM_TOKENS = 64
FORMATS = ("none", "mxfp4", "fp8")


def _weight(seed: int, shape: tuple[int, ...]) -> jax.Array:
    return jnp.ones(shape, jnp.bfloat16) if len(shape) == 1 else 0.02 * random(seed, *shape)


class _Part(nnx.Module):
    """Some of the columns of a kernel that other parts share. XLA multiplies by it only once."""

    def __init__(self, kernel: nnx.Param, start: int, inputs: int, outputs: tuple[int, ...]):
        self.kernel, self.start, self.inputs, self.outputs = kernel, start, inputs, outputs

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel, rows = self.kernel.get_value(), x.shape[: x.ndim - self.inputs]
        dot = peers.qwix_weight_only_dot if isinstance(kernel, qwix.QArray) else jnp.matmul
        y = dot(x.reshape(*rows, -1), kernel)
        return y[..., self.start :][..., : math.prod(self.outputs)].reshape(*rows, *self.outputs)


def _join(module: nnx.Module, names: Sequence[str], packed: Any, inputs: int = 1) -> None:
    """Makes one GEMM of the projections that read one input, as inference servers do.

    qwix packs it in the dtype `packed`, if there is one. The input has so many axes of features.
    """
    kernels = [getattr(module, name).kernel[...] for name in names]
    matrices = [x.reshape(math.prod(x.shape[:inputs]), -1) for x in kernels]
    whole, start = jnp.concatenate(matrices, axis=1), 0
    shared = nnx.Param(whole if packed is None else peers.qwix_rows(whole.T, packed))
    for name, kernel in zip(names, kernels, strict=True):
        setattr(module, name, _Part(shared, start, inputs, kernel.shape[inputs:]))
        start += math.prod(kernel.shape[inputs:])


def random_model(
    config: Mapping[str, Any], format: str, is_joined: bool = False, packed: Any = None
) -> llama.Llama:
    """With packed weights and an fp8 cache, or for the `format` "none", all in bf16.

    One that `is_joined` may be `packed` by qwix. Its layers share their arrays, so that it takes
    little memory.
    """
    rope, cache = Rope.from_config(config), None if format == "none" else "fp8"
    one_layer = {**config, "num_hidden_layers": 1}
    model = nnx.eval_shape(lambda: llama.Llama(one_layer, rope, cache, jnp.bfloat16))
    for seed, (_, variable) in enumerate(nnx.to_flat_state(nnx.state(model))):
        variable.set_value(_weight(seed, variable.shape))
    if format != "none":
        model = mxfp.quantize_params(model, jnp.zeros((1, 1), int), format=format)
    if is_joined:
        attention, mlp = model.layers[0].attention, model.layers[0].mlp
        _join(attention, ["query", "key", "value"], packed)
        _join(attention, ["out"], packed, inputs=2)
        _join(mlp, ["gate_proj", "up_proj"], packed)
        _join(mlp, ["down_proj"], packed)
        if model.lm_head:
            _join(model, ["lm_head"], packed)
    model.layers = nnx.List(nnx.clone(model.layers[0]) for _ in range(config["num_hidden_layers"]))
    return model


def _generate(model: llama.Llama, count: int) -> float:
    """Seconds for the first `count` tokens. That includes the prompt, and reading every token."""
    start = time.perf_counter()
    list(itertools.islice(generation.stream(model, [[1] * PROMPT], TOKENS), count))
    return time.perf_counter() - start


def _script(
    config: Mapping[str, Any], format: str, has_triton: bool = False, **layout: Any
) -> Callable[[], Result]:
    if has_triton:  # The script has a process of its own, in which the last flag counts.
        os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_gpu_enable_triton_gemm=true"
    model = random_model(config, format, **layout)
    compile_seconds = _generate(model, WARM_TOKENS)

    def measure() -> Result:
        # Each layer reads weights of its own, as a real one does.
        nnx.update(model, jax.tree.map(jnp.copy, nnx.state(model)))
        _generate(model, WARM_TOKENS)
        jax.block_until_ready(jnp.zeros(()) + 1)  # The stream had started on another chunk.
        return Result(_generate(model, TOKENS), compile_seconds=compile_seconds)

    return measure


def job(formats: Sequence[str] = FORMATS, config: Mapping[str, Any] = LLAMA_8B) -> Job:
    scripts = {}
    for format in formats:
        script = functools.partial(_script, config, format)
        if format == "none":
            scripts["bf16, joined"] = joined = functools.partial(script, is_joined=True)
            for who, packed in {"bf16, joined, Triton": None, **peers.QWIX_WEIGHTS}.items():
                scripts[who] = functools.partial(joined, has_triton=True, packed=packed)
        else:
            scripts[f"**`{format}`**"] = script
    return Job(scripts=scripts, tokens=TOKENS)


def _serving_script(config: Mapping[str, Any], format: str, count: int) -> Callable[[], Result]:
    model = random_model(config, format)
    prompts = np.random.default_rng(0).integers(
        config["vocab_size"], size=(REQUESTS, REQUEST_PROMPT)
    )

    def seconds(prompts: np.ndarray, ends: Sequence[int] = (), more: int = 0) -> float:
        start = time.perf_counter()
        list(serving.serve(model, prompts.tolist(), count + more, ends, step_tokens=2048))
        return time.perf_counter() - start

    def measure() -> Result:
        nnx.update(model, jax.tree.map(jnp.copy, nnx.state(model)))
        # These stop at once, but have the same shapes. A prompt of one token starts by decoding.
        ends = range(config["vocab_size"])
        compile_seconds = seconds(prompts, ends) + seconds(prompts[:, :1], ends, REQUEST_PROMPT - 1)
        return Result(seconds(prompts), compile_seconds=compile_seconds)

    return measure


def serving_job(
    formats: Sequence[str] = ("none", "fp8"),
    config: Mapping[str, Any] = LLAMA_8B,
    count: int = REQUEST_TOKENS,
) -> Job:
    """Continuous batching of short prompts with long answers. The time includes the prompts."""
    names = {format: "bf16" if format == "none" else f"**`{format}`**" for format in formats}
    scripts = {
        name: functools.partial(_serving_script, config, x, count) for x, name in names.items()
    }
    return Job(scripts=scripts, tokens=REQUESTS * count)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m examples.benchmarks.generation", description=__doc__
    )
    parser.add_argument("--weights", nargs="+", default=FORMATS, choices=llama.WEIGHT_FORMATS)
    formats = parser.parse_args().weights
    if jax.default_backend() != "gpu":
        parser.error(f"it needs a GPU, but found {jax.devices()[0].device_kind}")
    runner.run({"generation": functools.partial(job, formats)})


if __name__ == "__main__":
    main()
