"""Times every back end on the layers of real models, from 1 to 16384 tokens, and plots `auto`."""

import argparse
import dataclasses
import functools
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

import mxfp
from examples.benchmarks import dot
from examples.benchmarks.harness import Contender, close_to, measure, random
from examples.benchmarks.peers import CONTRACT_LAST

TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
LAYERS = {  # N and K.
    "Llama 8B, attention out": (4096, 4096),
    "Llama 8B, MLP up": (14336, 4096),
    "Llama 70B, MLP up": (28672, 8192),
    "Llama 70B, MLP down": (8192, 28672),
    "DeepSeek-V3, expert up": (2048, 7168),
    "DeepSeek-V3, KV latent": (576, 7168),
    "gpt-oss, expert up": (5760, 2880),
    "gpt-oss, expert down": (2880, 2880),
}
JOBS = {  # The recipe, and the format that the weight is stored in.
    "mxfp8 from bf16": ("mxfp8", None),
    "fp8 from bf16": ("fp8", None),
    "fp8_block from bf16": ("fp8_block", None),
    "mxfp8 x stored mxfp4": ("mxfp8", "mxfp4"),
    "bf16 x stored mxfp4": (None, "mxfp4"),
    "bf16 x stored nvfp4": (None, "nvfp4"),
    "bf16 x stored mxfp8": (None, "mxfp8"),
    "bf16 x stored fp8": (None, "fp8"),
}
_CHECKED = 61  # One column in this many is checked, which reaches every tile.


@dataclasses.dataclass(frozen=True)
class Point:
    """Seconds for each back end that can run a job, and for bf16."""

    layer: str
    job: str
    tokens: int
    seconds: dict[str, float]
    auto: str

    @property
    def speedup(self) -> float:
        return self.seconds["bf16"] / self.seconds[self.auto]

    @property
    def lag(self) -> float:
        """How much longer `auto` takes than the best of our back ends."""
        return self.seconds[self.auto] / min(t for k, t in self.seconds.items() if k != "bf16") - 1


def _check(expected: jax.Array, product: jax.Array) -> None:
    close_to(expected[: len(product)], 0.01)(product[:, ::_CHECKED])


def points(layer: str, jobs: Sequence[str] = tuple(JOBS)) -> Iterator[Point]:
    (n, k), plans = LAYERS[layer], {}
    x, w = random(0, max(TOKENS), k), random(1, n, k)
    xs = {m: x[:m] for m in TOKENS}
    plain = functools.partial(_check, dot.reference(x, w[::_CHECKED], None))
    contenders = {
        (None, m, "bf16"): Contender("bf16", dot.plain_dot, (xs[m], w), plain) for m in TOKENS
    }
    for job in jobs:
        recipe, format = JOBS[job]
        weight: Any = mxfp.quantize(w, format) if format else w
        rounded = weight if format else mxfp.quantize(w, mxfp.RECIPES[recipe].forward[1].format)
        columns = rounded.dequantize(jnp.float32)[::_CHECKED]
        check = functools.partial(_check, dot.reference(x, columns, mxfp.Recipe((recipe, None))))
        for m in TOKENS:
            plans[job, m] = mxfp.explain(xs[m], weight, CONTRACT_LAST, recipe)
            for backend in plans[job, m].able:
                fn = dot.dot(recipe=recipe, backend=backend)
                contenders[job, m, backend] = Contender(
                    f"{job}, {m}, {backend}", fn, (xs[m], weight), check
                )
    timings = dict(
        zip(contenders, measure(list(contenders.values()), rounds=1, calls=5), strict=True)
    )
    for (job, m), plan in plans.items():
        seconds = {backend: timings[job, m, backend].seconds for backend in plan.able}
        yield Point(
            layer, job, m, seconds | {"bf16": timings[None, m, "bf16"].seconds}, plan.backend
        )


def plot(results: Sequence[Point], path: pathlib.Path) -> None:
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    panels = figure.subplots(2, len(LAYERS) // 2, sharex=True, sharey=True)
    for axes, (layer, (n, k)) in zip(panels.flat, LAYERS.items(), strict=True):
        for job, (_, format) in JOBS.items():
            line = [(p.tokens, p.speedup) for p in results if (p.layer, p.job) == (layer, job)]
            axes.plot(*zip(*line, strict=True), ".-" if format else ".--", label=job, linewidth=1.2)
        axes.axhspan(0.01, 1, color="0.92", zorder=0)
        axes.set(xscale="log", yscale="log", ylim=(0.09, 3.6), title=f"{layer}\nN={n}, K={k}")
        axes.set_xticks(TOKENS[1::2], map(str, TOKENS[1::2]))
        axes.set_yticks(ticks := (0.1, 0.25, 0.5, 1, 1.5, 2, 3), map(str, ticks))
        axes.minorticks_off()
    figure.supylabel("speed over bf16 (grey: slower)")
    for axes in panels[-1]:
        axes.set_xlabel("tokens, M")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.benchmarks.sweep", description=__doc__)
    parser.add_argument("--plot", type=pathlib.Path, default="sweep.png", metavar="FILE")
    path = parser.parse_args().plot
    if not path.parent.is_dir():
        parser.error(f"cannot write {path}: its folder does not exist")
    results = []
    for layer in LAYERS:
        for point in points(layer):
            results.append(point)
            times = ", ".join(f"{name} {1e6 * t:.1f}" for name, t in point.seconds.items())
            print(f"{layer}; {point.job}; M={point.tokens}; auto: {point.auto}; µs: {times}")
    worst = max(results, key=lambda point: point.lag)
    print(f"At worst, auto is {worst.lag:.1%} behind the best back end: {worst}")
    plot(results, path)


if __name__ == "__main__":
    main()
