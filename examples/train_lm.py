"""Trains a small byte-level transformer in bf16 and in quantized recipes, and plots the loss."""

import argparse
import contextlib
import dataclasses
import functools
import math
import pathlib
import sysconfig
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from flax import nnx
from jax import P

import mxfp
from mxfp.attention import dot_product_attention
from mxfp.rope import Rope

try:
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}. Install it with: python -m pip install '.[examples]'") from error

HEAD = 32
ROTARY_HEAD = 64
TUNED = "mxfp4-tuned"
ROUTES = 2  # How many experts each token goes to.


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    hidden: int
    layers: int
    batch: int
    length: int
    steps: int
    held_out_batches: int
    experts: int = 0
    attention: str | None = None  # "bf16" or a format, with rotary positions. None is ALiBi.
    fused_loss: bool = False
    small_optimizer: bool = False


SIZES = {
    "small": Size(
        width=96, hidden=256, layers=2, batch=16, length=64, steps=280, held_out_batches=8
    ),
    "large": Size(
        width=384, hidden=1024, layers=6, batch=32, length=256, steps=1000, held_out_batches=32
    ),
}


def rules_for(recipe: str, size: Size) -> dict[str, mxfp.Recipe | str | None]:
    if recipe != TUNED:
        return {"blocks/.*": recipe}
    # With two bits of magnitude, clipping a block's largest value costs less than coarser steps.
    floor, noisy = mxfp.Quantizer("mxfp4", "floor"), mxfp.Quantizer("mxfp4", stochastic=True)
    tuned = mxfp.Recipe(floor, (noisy, floor), ("mxfp4", noisy), hadamard=32)
    return {f"blocks/layers/{size.layers - 1}/.*": None, "blocks/.*": tuned}


class Run(NamedTuple):
    losses: list[float]
    held_out_loss: float


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)


def swiglu(x: jax.Array) -> jax.Array:
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


class Mlp(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs):
        self.up = linear(size.width, 2 * size.hidden, rngs)
        self.down = linear(size.hidden, size.width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(swiglu(self.up(x)))


class Experts(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs):
        init, hidden = nnx.initializers.lecun_normal(batch_axis=0), size.hidden // ROUTES
        self.router = nnx.Linear(size.width, size.experts, use_bias=False, rngs=rngs)
        self.gate = nnx.Param(init(rngs.params(), (size.experts, size.width, hidden)))
        self.up = nnx.Param(init(rngs.params(), (size.experts, size.width, hidden)))
        self.down = nnx.Param(init(rngs.params(), (size.experts, hidden, size.width)))

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = x.reshape(-1, x.shape[-1])
        logits, chosen = jax.lax.top_k(self.router(tokens), ROUTES)
        matrices = self.gate[...], self.up[...], self.down[...]
        # A wrapper gives the experts their recipe.
        routed = mxfp.quantized_moe(
            tokens.astype(jnp.bfloat16), chosen, jax.nn.softmax(logits), *matrices, recipe=None
        )
        return routed.astype(x.dtype).reshape(x.shape)


def alibi_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Each head looks back with its own falloff, which stands in for positions."""
    slopes = 2.0 ** -jnp.linspace(0.5, 8, q.shape[2])
    bias = slopes[:, None, None] * jnp.arange(q.shape[1], dtype=jnp.float32)
    return jax.nn.dot_product_attention(q, k, v, bias[None], is_causal=True)


def rotary_attention(q: jax.Array, k: jax.Array, v: jax.Array, format: str) -> jax.Array:
    """It needs no bias, which the fp8 kernel does not take."""
    rope = Rope(q.shape[3])
    if format == "bf16":
        return jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True)
    return dot_product_attention(rope(q), rope(k), v, is_causal=True, format=format)


class Block(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs):
        self.format = size.attention
        self.head = math.gcd(size.width, ROTARY_HEAD) if size.attention else HEAD
        self.attention_norm, self.mlp_norm = (nnx.RMSNorm(size.width, rngs=rngs) for _ in range(2))
        self.qkv = linear(size.width, 3 * size.width, rngs)
        self.out = linear(size.width, size.width, rngs)
        self.mlp = (Experts if size.experts else Mlp)(size, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], -1, self.head)
        q, k, v = jnp.split(heads, 3, axis=2)
        if self.format:
            attended = rotary_attention(q, k, v, self.format)
        else:
            attended = alibi_attention(q, k, v)
        x += self.out(attended.reshape(x.shape))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs):
        self.embed = nnx.Embed(
            256, size.width, dtype=jnp.float32, embedding_init=nnx.initializers.normal(1), rngs=rngs
        )
        self.blocks = nnx.Sequential(*(Block(size, rngs) for _ in range(size.layers)))
        self.norm, self.head = nnx.RMSNorm(size.width, rngs=rngs), linear(size.width, 256, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """What the head reads."""
        return self.norm(self.blocks(self.embed(tokens))).astype(jnp.bfloat16)


def loss_of(model: Transformer, windows: jax.Array, head_recipe: str | None) -> jax.Array:
    x, labels = model(windows[:, :-1]), windows[:, 1:]
    if head_recipe:
        return mxfp.linear_cross_entropy(x, model.head.kernel.T, labels, recipe=head_recipe).mean()
    logits = model.head(x).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def standard_library() -> bytes:
    """The source of Python's standard library, less its tests: about 10 MB."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    skipped = {"test", "tests", "site-packages", "dist-packages", "encodings"}
    files = [
        *root.glob("*.py"),
        *(f for d in root.iterdir() if d.name not in skipped for f in d.rglob("*.py")),
    ]
    return b"".join(file.read_bytes() for file in sorted(files))


def split_windows(text: bytes, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Windows to train on, and batches of held-out ones. None overlap."""
    span, held_out = size.length + 1, size.held_out_batches * size.batch
    if len(text) < 2 * held_out * span:
        raise ValueError(f"it has {len(text)} bytes, but this size needs {2 * held_out * span}")
    windows = np.frombuffer(text, np.uint8, len(text) // span * span).reshape(-1, span)
    windows = np.random.default_rng(0).permutation(windows).astype(np.int32)
    return windows[held_out:], windows[:held_out].reshape(-1, size.batch, span)


def mesh_shape(text: str) -> tuple[int, int]:
    data, model = map(int, text.split("x"))
    if min(data, model) < 1:
        raise ValueError(text)
    return data, model


def make_mesh(shape: tuple[int, int], size: Size) -> jax.sharding.Mesh:
    if math.prod(shape) > jax.device_count():
        raise ValueError(
            f"it needs {math.prod(shape)} devices, but there are {jax.device_count()}. "
            "On a CPU, set JAX_NUM_CPU_DEVICES."
        )
    if size.batch % shape[0] or size.width % math.lcm(*shape) or size.hidden % shape[1]:
        raise ValueError(
            f"its sizes must divide the batch of {size.batch}, the width of {size.width} and the "
            f"hidden size of {size.hidden}."
        )
    return jax.make_mesh(shape, ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)


def shard(model: Transformer) -> None:
    """FSDP over the mesh axis "data", and tensor parallelism over "model"."""
    for block in model.blocks.layers:
        mlp, has_experts = block.mlp, isinstance(block.mlp, Experts)
        ups = (mlp.gate, mlp.up) if has_experts else (mlp.up.kernel,)
        down = mlp.down if has_experts else mlp.down.kernel
        for weights, axes in (
            ((block.qkv.kernel, *ups), ("data", "model")),
            ((block.out.kernel, down), ("model", "data")),
        ):
            for w in weights:
                w.set_value(jax.device_put(w[...], P(*[None] * (w.ndim - 2), *axes)))


@functools.cache  # With the same optimizer, another seed reuses the compiled step.
def adam(steps: int, is_small: bool) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps, 1e-4)
    adamw = mxfp.optim.adamw if is_small else optax.adamw
    return optax.chain(optax.clip_by_global_norm(1), adamw(schedule, b2=0.95, weight_decay=0.1))


@nnx.jit(static_argnums=3)
def step(
    model: Transformer, optimizer: nnx.Optimizer, batch: jax.Array, head_recipe: str | None
) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_of)(model, batch, head_recipe)
    optimizer.update(model, gradients)
    return loss


evaluate = nnx.jit(loss_of, static_argnums=2)


def train(recipe: str, seed: int, size: Size, windows: np.ndarray, held_out: np.ndarray) -> Run:
    """If the size sets `attention`, the recipe is its format, and the matmuls stay in bf16."""
    size = dataclasses.replace(size, attention=size.attention and recipe)
    model = Transformer(size, nnx.Rngs(seed))
    head_recipe = "mxfp8" if size.fused_loss and recipe != "bf16" else None
    if is_small := size.small_optimizer and recipe != "bf16":  # It keeps the weights' low bits.
        nnx.update(model, jax.tree.map(lambda w: w.astype(jnp.bfloat16), nnx.state(model)))
    if is_on_mesh := not jax.sharding.get_abstract_mesh().empty:
        shard(model)
    if recipe != "bf16" and not size.attention:
        model = mxfp.quantize_model(model, rules_for(recipe, size))
    optimizer = nnx.Optimizer(model, adam(size.steps, is_small), wrt=nnx.Param)

    def place(batch: np.ndarray) -> jax.Array:
        return jax.device_put(batch, P("data") if is_on_mesh else None)

    order = np.resize(
        np.random.default_rng(seed).permutation(len(windows)), (size.steps, size.batch)
    )
    losses = []
    for indices in (bar := tqdm.tqdm(order, f"{recipe}, seed {seed}", disable=None)):
        losses.append(float(step(model, optimizer, place(windows[indices]), head_recipe)))
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    held_out_losses = [evaluate(model, place(batch), head_recipe) for batch in held_out]
    return Run(losses, float(np.mean(held_out_losses)))


def plot(runs: Mapping[str, Run], path: pathlib.Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    whole, excess = figure.subplots(1, 2)
    first_name, first = next(iter(runs.items()))
    window = max(1, len(first.losses) // 25)

    def smooth(losses: list[float]) -> np.ndarray:
        return np.convolve(losses, np.ones(window) / window, "valid")

    steps = np.arange(window, len(first.losses) + 1)
    for name, run in runs.items():
        whole.plot(steps, smooth(run.losses), label=name, linewidth=1)
        excess.plot(steps, 100 * (smooth(run.losses) / smooth(first.losses) - 1), linewidth=1)
    whole.set(xlabel="step", ylabel=f"training loss, nats a byte (mean of {window} steps)")
    excess.set(xlabel="step", ylabel=f"% over {first_name}")
    whole.legend()
    figure.savefig(path, dpi=90)


def print_loss(name: str, loss: float, baseline: float) -> None:
    print(f"{name}: held-out loss {loss:.4f} ({loss / baseline - 1:+.2%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=pathlib.Path, metavar="FILE", help="default: Python's library"
    )
    quantized = parser.add_mutually_exclusive_group()
    quantized.add_argument(
        "--recipes", nargs="+", default=["mxfp8"], choices=[*mxfp.RECIPES, TUNED], metavar="NAME"
    )
    quantized.add_argument(
        "--attention",
        nargs="+",
        choices=["fp8", "mxfp8", "mxfp4", "nvfp4"],
        metavar="FORMAT",
        help="quantize attention instead of the matmuls; every run then has rotary positions",
    )
    parser.add_argument(
        "--size", default="small", choices=SIZES, help="large: 10.8M parameters, for a GPU"
    )
    parser.add_argument("--steps", type=int)
    for flag, what in (("fused-loss", "linear_cross_entropy"), ("small-optimizer", "optim.adamw")):
        parser.add_argument(
            f"--{flag}", action="store_true", help=f"quantized runs use mxfp.{what}"
        )
    parser.add_argument(
        "--experts", type=int, default=0, metavar="N", help=f"route each token to {ROUTES} of N"
    )
    parser.add_argument("--seeds", type=int, default=1, help="how many runs each recipe gets")
    parser.add_argument(
        "--bf16-seeds", type=int, default=1, help="more show the spread between runs"
    )
    parser.add_argument(
        "--mesh",
        type=mesh_shape,
        nargs="?",
        const=(jax.device_count(), 1),
        metavar="DATAxMODEL",
        help="FSDP times tensor parallelism, such as 4x2; without a value, FSDP on all devices",
    )
    parser.add_argument("--plot", type=pathlib.Path, default="loss.png", metavar="FILE")
    arguments = parser.parse_args()
    options = {
        name: getattr(arguments, name) for name in ("experts", "fused_loss", "small_optimizer")
    }
    size = dataclasses.replace(SIZES[arguments.size], **options)
    size = dataclasses.replace(size, attention="bf16") if arguments.attention else size
    size = size if arguments.steps is None else dataclasses.replace(size, steps=arguments.steps)
    if min(size.steps, arguments.seeds, arguments.bf16_seeds) < 1:
        parser.error("--steps, --seeds and --bf16-seeds must be at least 1")
    if size.experts and size.experts < ROUTES:
        parser.error(f"--experts must be at least {ROUTES}")
    if not arguments.plot.parent.is_dir() or arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(
            f"cannot write {arguments.plot}: name a .png, .svg or .pdf in a folder that exists"
        )
    try:
        data = split_windows(
            arguments.text.read_bytes() if arguments.text else standard_library(), size
        )
    except (OSError, ValueError) as error:
        parser.error(f"cannot train on {arguments.text}: {error}")
    try:
        mesh = arguments.mesh and make_mesh(arguments.mesh, size)
    except ValueError as error:
        parser.error("cannot train on a mesh of {}x{}: ".format(*arguments.mesh) + str(error))

    seeds = {"bf16": max(arguments.seeds, arguments.bf16_seeds)}
    seeds |= dict.fromkeys(arguments.attention or arguments.recipes, arguments.seeds)
    runs, losses = dict[str, Run](), {recipe: list[float]() for recipe in seeds}
    for recipe, count in seeds.items():
        for seed in range(count):
            with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
                runs[name := f"{recipe}, seed {seed}"] = run = train(recipe, seed, size, *data)
            losses[recipe].append(run.held_out_loss)
            print_loss(name, run.held_out_loss, losses["bf16"][0 if recipe == "bf16" else seed])
        if count > 1:
            print_loss(f"{recipe}, mean", *(np.mean(losses[r][:count]) for r in (recipe, "bf16")))
    plot(runs, arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
