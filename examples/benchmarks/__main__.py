"""Prints the tables of docs/performance.md."""

import argparse
import importlib.metadata
import os

# torch shares the GPU, so JAX must not claim most of its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from examples.benchmarks import attention, dot, rope, sparse, training, weights

SUITES = {
    "dot": dot.against_peers,
    "routes": dot.routes,
    "quantize": dot.quantize,
    "training": training.mlp,
    "tracing": training.tracing,
    "rope": rope.layouts,
    "forward": attention.forward,
    "backward": attention.backward,
    "decode": attention.decode,
    "cpu-cache": attention.cpu,
    "weights": weights.weight_only,
    "select": sparse.selection,
    "sparse": sparse.decode,
}


def shape(text: str) -> dot.Shape:
    m, n, k = map(int, text.split("x"))
    if min(m, n, k) < 1:
        raise ValueError(text)
    return m, n, k


def main() -> None:
    epilog = "\n".join(f"{name:10}{suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m examples.benchmarks",
        description=__doc__,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument(
        "--shape",
        type=shape,
        action="append",
        metavar="MxNxK",
        help="in place of a suite's own; may be repeated",
    )
    arguments = parser.parse_args()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "qwix"))
    flags = os.environ.get("XLA_FLAGS", "default XLA flags")
    print(f"{jax.devices()[0].device_kind}, {versions}, {flags}")
    for name in arguments.suites:
        SUITES[name](arguments.shape)


if __name__ == "__main__":
    main()
