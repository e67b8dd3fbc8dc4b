"""Runs a Llama-family model on packed weights: generates text, and measures each format."""

import argparse
import functools
import json
import pathlib
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import mxfp
from mxfp.attention import GroupedQueryAttention, PagedBatch
from mxfp.rope import Rope

try:
    import huggingface_hub
    import tokenizers
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}. Install it with: python -m pip install '.[examples]'") from error

if __package__:
    from . import generation, serving
else:  # It runs as a script, or beside a notebook.
    import generation
    import serving

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
FORMATS = ["none", "fp8", "mxfp8", "nvfp4", "mxfp4"]
WEIGHT_FORMATS = [*FORMATS, "fp8_tensor", "fp8_block2d", "int8", "int4"]
TOKENIZER_FILES = [
    "tokenizer*",
    "special_tokens_map.json",
    "chat_template*",
    "generation_config.json",
]
CONFIGS = "config.json", "generation_config.json"
WINDOW = 256
ACTIVATIONS = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}
# Our parameters, by the names that they have in a checkpoint.
RENAMES = {
    "attention.query_ln.scale": "self_attn.q_norm.weight",
    "attention.key_ln.scale": "self_attn.k_norm.weight",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    ".kernel": ".weight",
    ".scale": ".weight",
    ".embedding": ".weight",
}


class Mlp(nnx.Module):
    def __init__(self, config: Mapping[str, Any], **options: Any):
        width, hidden = config["hidden_size"], config["intermediate_size"]
        options["use_bias"] = config["model_type"] == "llama" and bool(config.get("mlp_bias"))
        self.gate_proj = nnx.Linear(width, hidden, **options)
        self.up_proj = nnx.Linear(width, hidden, **options)
        self.down_proj = nnx.Linear(hidden, width, **options)
        self.activation = config.get("hidden_act", "silu")

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: Mapping[str, Any], rope: Rope, cache: str | None, **options: Any):
        width = config["hidden_size"]
        heads = config["num_attention_heads"]
        family = config["model_type"]
        self.attention = GroupedQueryAttention(
            heads,
            width,
            heads * rope.dim,
            num_kv_heads=config.get("num_key_value_heads"),
            use_bias=family == "qwen2" or bool(config.get("attention_bias")),
            normalize_qk=family == "qwen3" and "rms",
            window=config.get("sliding_window", 4096) if family == "mistral" else None,
            rope=rope,
            recipe=None,
            format=cache,
            **options,
        )
        if family == "qwen2":
            self.attention.out.bias = None
        if family == "qwen3":
            self.attention.query_ln.epsilon = self.attention.key_ln.epsilon = config["rms_norm_eps"]
        self.mlp = Mlp(config, **options)
        self.input_layernorm, self.post_attention_layernorm = (
            nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], **options) for _ in range(2)
        )

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        x += self.attention(self.input_layernorm(x), **options)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    def __init__(self, config: Mapping[str, Any], rope: Rope, cache: str | None, dtype: Any):
        width, words = config["hidden_size"], config["vocab_size"]
        options = {"dtype": dtype, "param_dtype": dtype, "rngs": nnx.Rngs(0)}
        self.embed_tokens = nnx.Embed(words, width, **options)
        self.layers = nnx.List(
            Layer(config, rope, cache, **options) for _ in range(config["num_hidden_layers"])
        )
        self.norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], **options)
        is_tied = config.get("tie_word_embeddings")
        self.lm_head = None if is_tied else nnx.Linear(width, words, use_bias=False, **options)

    def __call__(self, tokens: jax.Array, decode: bool = False) -> jax.Array:
        return self._logits(self._hidden(tokens, decode=decode))

    def init_caches(self, batch: int, capacity: int) -> None:
        for layer in self.layers:
            layer.attention.init_cache((batch, capacity, 0), self.norm.dtype)

    def next_logits(self, tokens: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        x = self._hidden(tokens, decode=True, lengths=lengths)
        return self._logits(x[:, -1] if lengths is None else x[jnp.arange(len(x)), lengths - 1])

    def init_pages(self, count: int, page_size: int) -> None:
        for layer in self.layers:
            layer.attention.init_pages(count, page_size, self.norm.dtype)

    def paged_logits(self, tokens: jax.Array, batch: PagedBatch) -> jax.Array:
        return self._logits(self._hidden(tokens[None], paged=batch)[0, batch.query_starts[1:] - 1])

    def _hidden(self, tokens: jax.Array, **options: Any) -> jax.Array:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, **options)
        return x

    def _logits(self, x: jax.Array) -> jax.Array:
        return (self.lm_head or self.embed_tokens.attend)(self.norm(x)).astype(jnp.float32)


def default_dtype() -> Any:
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def download(model: str) -> pathlib.Path:
    """The folder of a model on the hub, unless `model` is a folder already."""
    if pathlib.Path(model).is_dir():
        return pathlib.Path(model)
    files = ["config.json", "model*.safetensors*", *TOKENIZER_FILES]
    return pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=files))


def read_config(folder: pathlib.Path) -> dict[str, Any]:
    config = json.loads((folder / "config.json").read_bytes())
    if (family := config.get("model_type")) not in FAMILIES:
        raise ValueError(f"it is a {family}; this runs {', '.join(FAMILIES)}")
    if config.get("use_sliding_window"):
        raise ValueError("it has use_sliding_window; this runs Qwen's full attention")
    if (activation := config.get("hidden_act", "silu")) not in ACTIVATIONS:
        raise ValueError(f"its hidden_act is {activation}; this runs {', '.join(ACTIVATIONS)}")
    return {"rms_norm_eps": 1e-6} | config


def build(
    config: Mapping[str, Any],
    tensors: Mapping[str, Any],
    dtype: Any,
    cache: str | None = None,
    layout: str | None = None,
) -> Llama:
    """The model that has a checkpoint's tensors for its parameters."""
    rope, unused = Rope.from_config(config, layout=layout), dict(tensors)
    model = nnx.eval_shape(lambda: Llama(config, rope, cache, dtype))
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        name = ".".join(map(str, path if path[0] == "lm_head" else ("model", *path)))
        for ours, theirs in RENAMES.items():
            name = name.replace(ours, theirs)
        if name not in unused:
            raise ValueError(f"it has no tensor {name}")
        if not isinstance(tensor := unused.pop(name), mxfp.QTensor):
            tensor = tensor.astype(dtype)
        variable.set_value((tensor.T if path[-1] == "kernel" else tensor).reshape(variable.shape))
    if names := [name for name in unused if re.fullmatch(r"model\..*\.(weight|bias)", name)]:
        raise ValueError(f"its config has no use for the tensor {names[0]}")
    return model


def as_floats(tensors: Mapping[str, Any], dtype: Any = None) -> dict[str, Any]:
    return {
        name: x.dequantize(dtype) if isinstance(x, mxfp.QTensor) else x
        for name, x in tensors.items()
    }


def load(
    folder: pathlib.Path,
    dtype: Any,
    cache: str | None = None,
    layout: str | None = None,
    keep_packed: bool = True,
) -> Llama:
    config, tensors = read_config(folder), mxfp.load(folder)
    tensors = tensors if keep_packed else as_floats(tensors, dtype)
    model = build(config, tensors, dtype, cache, layout)
    is_packed = any(isinstance(x, mxfp.QTensor) for x in tensors.values())
    return mxfp.quantize_model(model, recipe=None) if is_packed else model


def load_as_function(
    folder: pathlib.Path, dtype: Any
) -> tuple[Callable[..., jax.Array], dict[str, jax.Array], dict[str, jax.Array]]:
    """`logits(matrices, others, tokens)`, the layers' matrices, and the other tensors.

    They have the checkpoint's names and shapes, so once packed they are ready for `mxfp.export`.
    """
    config, others = read_config(folder), as_floats(mxfp.load(folder))
    matrices = {name: others.pop(name) for name in list(others) if name.endswith("_proj.weight")}

    def logits(matrices: dict[str, Any], others: dict[str, Any], tokens: jax.Array) -> jax.Array:
        return build(config, matrices | others, dtype)(tokens)

    return logits, matrices, others


def export(source: pathlib.Path, folder: pathlib.Path, format: str) -> None:
    """Rounds the matrices of the layers to the nearest values, and writes the model."""
    logits, matrices, others = load_as_function(source, jnp.float32)
    packed = mxfp.quantize_params(logits, matrices, others, jnp.zeros((1, 1), int), format=format)
    mxfp.export(folder, packed | others, config=source)


def load_tokenizer(folder: pathlib.Path) -> Any:
    tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    # From version 1.0, a tokenizer is compiled first. transformers still pins older ones.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def end_of_text(folder: pathlib.Path) -> set[int]:
    """The tokens that end an answer, by either of a model's configs."""
    configs = [
        json.loads(path.read_bytes()) for path in map(folder.joinpath, CONFIGS) if path.exists()
    ]
    return set(jax.tree.leaves([config.get("eos_token_id") for config in configs]))


def next_token_loss(model: Callable[..., jax.Array], tokens: jax.Array) -> jax.Array:
    logs = jax.nn.log_softmax(model(tokens[:, :-1]))
    return -jnp.take_along_axis(logs, tokens[:, 1:, None], axis=2).mean()


def perplexity(model: Llama, tokens: np.ndarray, length: int = WINDOW) -> float:
    """Over windows of `length` tokens, each read from its start."""
    loss = nnx.jit(lambda model, window: next_token_loss(model, window[None]))
    size = min(length, len(tokens))
    windows = tokens[: len(tokens) // size * size].reshape(-1, size)
    return float(np.exp(np.mean([loss(model, window) for window in windows])))


def answer(model: Llama, prompts: list[list[int]], **options: Any) -> list[list[int]]:
    """By continuous batching if the options have `rows`, and otherwise as one batch."""
    if "rows" in options:
        return [tokens for _, tokens in sorted(serving.serve(model, prompts, **options))]
    return np.stack(list(generation.stream(model, prompts, **options)), axis=1).tolist()


def measure(
    model: Llama, text: np.ndarray, prompts: list[list[int]], **options: Any
) -> tuple[list[str], list[list[int]]]:
    """Cells of the table, and the tokens that follow each prompt. The time includes the prompts."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(model)))
    answer(model, prompts, **options)  # Compiles.
    start = time.perf_counter()
    tokens = answer(model, prompts, **options)
    rate = sum(map(len, tokens)) / (time.perf_counter() - start)
    cells = [f"{perplexity(model, text):.2f}", f"{size / 1e6:.0f}"]
    model.init_caches(1, WINDOW)
    caches = [layer.attention.cache.get_value() for layer in model.layers]
    per_token = sum(cache.nbytes / cache.stored_keys.length for cache in caches)
    return [*cells, f"{per_token:.0f}", f"{rate:.1f}"], tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a hub id or a folder",
    )
    parser.add_argument(
        "--weights", nargs="+", default=["none", "mxfp8", "nvfp4"], choices=WEIGHT_FORMATS
    )
    parser.add_argument("--caches", nargs="+", default=["fp8"], choices=FORMATS)
    parser.add_argument("--prompt", nargs="+", default=["The capital of France is"], help="a batch")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, help="sample among so many tokens (default: all)")
    parser.add_argument("--top-p", type=float, default=1, help="and the fewest that weigh so much")
    parser.add_argument("--rows", type=int, help="serve so many prompts at once, from pages")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chunk", type=int, default=8, help="tokens for each call to the device")
    license = pathlib.Path(__file__).parents[1] / "LICENSE"
    parser.add_argument(
        "--text", type=pathlib.Path, default=license, metavar="FILE", help="for the perplexity"
    )
    parser.add_argument(
        "--export",
        type=pathlib.Path,
        metavar="FOLDER",
        help="write the model in the last of --weights, for transformers, and measure that folder",
    )
    arguments = parser.parse_args()
    exported = arguments.weights[-1] if arguments.export else None
    if exported == "none":
        parser.error("--export writes the last of --weights, which must be a format")
    limits = {"tokens": 1, "chunk": 1, "rows": 1, "top_k": 1, "top_p": 0, "temperature": 0}
    for flag, least in limits.items():
        if (value := getattr(arguments, flag)) is not None and not value >= least:
            parser.error(f"--{flag.replace('_', '-')} is {value}: pass {least} or more")
    sampler = generation.Sampler(arguments.temperature, arguments.top_k, arguments.top_p)
    options = {"sampler": sampler, "seed": arguments.seed, "chunk": arguments.chunk}
    dtype = default_dtype()
    try:
        folder = download(arguments.model)
        tokenizer = load_tokenizer(folder)
        text = np.array(tokenizer.encode(arguments.text.read_text("utf-8")).ids)
        prompts = [tokenizer.encode(prompt).ids for prompt in arguments.prompt]
        if len(text) < 2 or not all(prompts):
            parser.error("each --prompt needs a token, and --text needs two")
        load(folder, dtype)
        if arguments.rows:
            options |= {"rows": arguments.rows, "end_of_text": end_of_text(folder)}
        if exported:
            if arguments.export.exists() and arguments.export.samefile(folder):
                parser.error("--export would overwrite the model: name another folder")
            export(folder, arguments.export, exported)
    except (OSError, ValueError) as error:
        parser.error(f"cannot run {arguments.model}: {error}")

    print("| weights | cache | perplexity | weights, MB | cache, bytes a token | tokens/s | text |")
    print("| --- " * 7 + "|")
    for weights in arguments.weights:
        for cache in arguments.caches:
            as_stored = weights in ("none", exported)
            source = arguments.export if weights == exported else folder
            model = load(source, dtype, None if cache == "none" else cache, keep_packed=as_stored)
            if not as_stored:
                model = mxfp.quantize_params(model, jnp.zeros((1, 1), int), format=weights)
            cells, tokens = measure(model, text, prompts, count=arguments.tokens, **options)
            texts = ", ".join(repr(tokenizer.decode(row)) for row in tokens)
            print(f"| {' | '.join([weights, cache, *cells, texts])} |", flush=True)


if __name__ == "__main__":
    main()
