"""Traces a function in its parameters alone, and runs the rewritten trace."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._models.matmuls import decide
from mxfp._models.provenance import Matmul, Program, analyze
from mxfp._models.rewrite import evaluate
from mxfp._models.settings import Settings, path_name
from mxfp._numerics.qtensor import QTensor
from mxfp._pytrees import replaced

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


def _is_weight(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | QTensor) and jnp.issubdtype(x.dtype, jnp.inexact)


def _warn_of_misses(program: Program, settings: Settings) -> None:
    for matmul in program.matmuls():
        if (verdict := decide(matmul, settings)).missed:
            warnings.warn(
                f"The matmul of {' + '.join(matmul.paths)!r} stays unquantized: {verdict.reason}. "
                "Call mxfp.quantized_dot there, or give the path the rule None.",
                stacklevel=4,
            )


class Trace(NamedTuple):
    """A function of its float and packed parameters.

    Attributes:
      weights: those parameters, by their place among the leaves.
      rebuild: makes the function's result from the program's.
    """

    program: Program
    paths: list[str]
    weights: dict[int, Any]
    rebuild: Callable[[list[Any]], Any]


def trace(fn: Callable[[Any], Any], params: Any, settings: Settings) -> Trace:
    """`fn` sees a packed parameter as the floats that it stands for."""
    paths, leaves, tree = named_leaves(params, settings.prefix)
    settings.check_patterns(paths)
    weights = {
        i: x if isinstance(x, QTensor) else jnp.asarray(x)
        for i, x in enumerate(leaves)
        if _is_weight(x)
    }
    shapes = []

    def flat_fn(*values: jax.Array) -> list[jax.Array]:
        results, result_tree = jax.tree.flatten(
            fn(jax.tree.unflatten(tree, replaced(leaves, list(weights), values)))
        )
        traced = [i for i, result in enumerate(results) if isinstance(result, jax.core.Tracer)]
        shapes.append((result_tree, replaced(results, traced, [None] * len(traced)), traced))
        return [results[i] for i in traced]

    jaxpr = jax.make_jaxpr(flat_fn)(*map(_stand_in, weights.values()))
    ((result_tree, untraced, traced),) = shapes

    def rebuild(results: list[Any]) -> Any:
        results = [x if isinstance(x, QTensor) else jnp.asarray(x) for x in results]
        return jax.tree.unflatten(result_tree, replaced(untraced, traced, results))

    return Trace(analyze(jaxpr, [(paths[i],) for i in weights]), paths, weights, rebuild)


def _stand_in(x: Any) -> Any:
    if not isinstance(x, QTensor):
        return x
    like = jax.typeof(x.values)
    sharding = None if like.sharding.mesh.empty else like.sharding
    return jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=sharding, manual_axis_type=like.manual_axis_type
    )


def call_quantized(fn: Callable[[Any], Any], params: Any, settings: Settings) -> Any:
    """`fn(params)`, with the matmuls that its float and packed leaves feed quantized."""
    program, _, weights, rebuild = trace(fn, params, settings)
    if (seen := _observer.get()) is None:
        _warn_of_misses(program, settings)
    else:
        settings = dataclasses.replace(settings, dots={})
        seen.append((list(program.matmuls()), settings))
    return rebuild(evaluate(program, settings, *weights.values()))
