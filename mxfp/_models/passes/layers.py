"""Cuts a scan into runs of steps, wherever a rule gives the next layer another recipe."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._models.analysis.provenance import Program
from mxfp._models.rewrite import Loop, LoopRewrite, Scan, Scope
from mxfp._models.settings import Settings


def _cuts(body: Program, settings: Settings, depth: int) -> set[int]:
    """The steps of the scan at `depth` at which some matmul's recipe changes."""
    cuts = set[int]()
    for matmul in body.matmuls():
        for source in matmul.weight.sources:
            if (layers := source.layers(matmul.steps)) is not None:
                recipes = [
                    [settings.ruling(source.path, layer) for layer in step.flat]
                    for step in layers.swapaxes(0, depth)[:, None]
                ]
                cuts |= {i for i in range(1, len(recipes)) if recipes[i] != recipes[i - 1]}
    return cuts


def _in_runs(cuts: Sequence[int], reverse: bool, scan: Scan, loop: Loop) -> Any:
    runs = list(itertools.starmap(range, itertools.pairwise([0, *cuts, len(loop.steps)])))
    carry, parts = loop.carry, {}
    for run in reversed(runs) if reverse else runs:
        cut = functools.partial(lax.slice_in_dim, start_index=run.start, limit_index=run.stop)
        carry, parts[run] = scan(Loop(loop.step, carry, jax.tree.map(cut, loop.xs), run))
    return carry, jax.tree.map(lambda *ys: jnp.concatenate(ys), *map(parts.get, runs))


def cut_scans(scope: Scope) -> Iterator[LoopRewrite]:
    settings, depth = scope.context.settings, len(scope.context.steps)
    for index, body in scope.scans.items() if settings.has_layer_rules else ():
        if cuts := sorted(_cuts(body, settings, depth)):
            reverse = scope.graph.eqns[index].params["reverse"]
            yield LoopRewrite(index, functools.partial(_in_runs, cuts, reverse))
