"""Traces a function in its parameters alone, and runs the rewritten trace."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._models.matmuls import decide
from mxfp._models.provenance import Matmul, analyze
from mxfp._models.rewrite import evaluate
from mxfp._models.settings import Settings, path_name
from mxfp._pytrees import replaced
from mxfp._qtensor import QTensor

Seen = list[tuple[list[Matmul], Settings]]
_observer = contextvars.ContextVar[Seen | None]("observer", default=None)


@contextlib.contextmanager
def observing() -> Iterator[Seen]:
    """Collects the matmuls of each wrapped call that is traced within."""
    seen: Seen = []
    token = _observer.set(seen)
    try:
        yield seen
    finally:
        _observer.reset(token)


def named_leaves(params: Any, prefix: str = "") -> tuple[list[str], list[Any], Any]:
    pairs, tree = jax.tree.flatten_with_path(params, lambda x: isinstance(x, QTensor))
    return [prefix + path_name(keys) for keys, _ in pairs], [leaf for _, leaf in pairs], tree


def _is_float_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.inexact)


def _announce(matmuls: list[Matmul], settings: Settings) -> None:
    if (seen := _observer.get()) is not None:
        seen.append((matmuls, settings))
        return
    for matmul in matmuls:
        if (verdict := decide(matmul, settings)).missed:
            warnings.warn(
                f"The matmul of {' + '.join(matmul.paths)!r} stays unquantized: {verdict.reason}. "
                "Call mxfp.quantized_dot there, or give the path the rule None.",
                stacklevel=4,
            )


def call_quantized(fn: Callable[[Any], Any], params: Any, settings: Settings) -> Any:
    """`fn(params)`, with the matmuls that its float leaves feed quantized."""
    paths, leaves, tree = named_leaves(params, settings.prefix)
    settings.check_patterns(paths)
    weights = [i for i, leaf in enumerate(leaves) if _is_float_array(leaf)]
    shapes = []

    def flat_fn(*values: jax.Array) -> list[jax.Array]:
        results, result_tree = jax.tree.flatten(
            fn(jax.tree.unflatten(tree, replaced(leaves, weights, values)))
        )
        traced = [i for i, result in enumerate(results) if isinstance(result, jax.core.Tracer)]
        shapes.append((result_tree, replaced(results, traced, [None] * len(traced)), traced))
        return [results[i] for i in traced]

    values = [jnp.asarray(leaves[i]) for i in weights]
    program = analyze(jax.make_jaxpr(flat_fn)(*values), [(paths[i],) for i in weights])
    _announce(list(program.matmuls()), settings)
    ((result_tree, untraced, traced),) = shapes
    results = [jnp.asarray(result) for result in evaluate(program, settings, *values)]
    return jax.tree.unflatten(result_tree, replaced(untraced, traced, results))
