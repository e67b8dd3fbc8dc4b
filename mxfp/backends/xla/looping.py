"""A ragged dot as a loop over tiles of tokens, each of which is a dense GEMM.

Only a group's own tokens meet its matrix, so the work does not grow with the number of groups.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp import _compat
from mxfp._arrays import ceil_div
from mxfp._numerics.layout import with_row_scales
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import Target
from mxfp._ops.routing.protocol import Method
from mxfp.backends.groups import Groups, usual_tile
from mxfp.backends.problem import Backend, GemmProblem, Operand

Product = Callable[[Operand, Operand], jax.Array]


def _cutter(operand: Operand, axis: int, size: int) -> Callable[[jax.Array], Operand]:
    """Gives `size` entries along `axis`, from a traced start.

    A loop must close over the arrays as they lie in memory, or XLA would transpose them whole.
    """
    data = operand.data
    if isinstance(data, QTensor) and data.cross_axis is not None and axis == 1:
        data = with_row_scales(data)  # A tile may start inside a square.
    if operand.transposed:
        data, axis = data.mT, axis and 2

    def cut(start: jax.Array) -> Operand:
        def of_leaf(x: jax.Array) -> jax.Array:
            return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, start, size, axis)

        part = jax.tree.map(of_leaf, data)
        return dataclasses.replace(operand, data=part.mT if operand.transposed else part)

    return cut


def _by_rows(multiply: Product, problem: GemmProblem, groups: Groups) -> jax.Array:
    (_, m, n, _), edges = problem.sizes, groups.edges
    length = jax.core.min_dim(usual_tile(m, groups.count), m)
    rows_from, matrix_of = _cutter(problem.lhs, 1, length), _cutter(problem.rhs, 0, 1)

    def add_group(group: jax.Array, result: jax.Array) -> jax.Array:
        start, end = edges[group], edges[group + 1]

        def add_tile(tile: jax.Array, result: jax.Array) -> jax.Array:
            first = jnp.minimum(start + tile * length, m - length)
            rows = first + lax.broadcasted_iota(jnp.int32, (1, length, 1), 1)
            product = multiply(rows_from(first), matrix_of(group))
            before = lax.dynamic_slice_in_dim(result, first, length, 1)
            product = jnp.where((rows >= start) & (rows < end), product, before)
            return lax.dynamic_update_slice_in_dim(result, product, first, 1)

        return lax.fori_loop(0, ceil_div(end - start, length), add_tile, result)

    zeros = _compat.vary_like(jnp.zeros((1, m, n), problem.out_dtype), problem)
    return lax.fori_loop(0, groups.count, add_group, zeros)


def _by_contraction(multiply: Product, problem: GemmProblem, groups: Groups) -> jax.Array:
    _, m, n, length = problem.sizes
    left, right = (_cutter(x, 0, 1) for x in (problem.lhs, problem.rhs))
    zeros = _compat.vary_like(jnp.zeros((m, n), jnp.float32), problem)

    def add_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
        return total + multiply(left(tile), right(tile))[0]

    def of_group(tiles: Any) -> jax.Array:
        first, end = tiles
        return lax.fori_loop(first, end, add_tile, zeros).astype(problem.out_dtype)

    firsts = groups.first_tiles(length)
    return lax.map(of_group, (firsts, firsts + ceil_div(jnp.diff(groups.edges), length)))


def _run(dense: Callable[..., jax.Array], problem: GemmProblem, target: Target) -> jax.Array:
    groups = problem.groups
    assert groups is not None
    dtype = np.dtype(np.float32) if groups.contracted else problem.out_dtype

    def multiply(lhs: Operand, rhs: Operand) -> jax.Array:
        tile = dataclasses.replace(problem, lhs=lhs, rhs=rhs, out_dtype=dtype, groups=None)
        return dense(tile, target)

    return (_by_contraction if groups.contracted else _by_rows)(multiply, problem, groups)


def over_tiles(dense: Method) -> Method:
    description = f"for each tile of a group's rows: {dense.description}"
    return dense._replace(description=description, run=functools.partial(_run, dense.run))


def why_no_loop(problem: GemmProblem, target: Target) -> str | None:
    """Why `lax.ragged_dot` serves better, although only a TPU spares it the other groups' rows."""
    if problem.groups and problem.groups.xla_partitions:
        return "XLA cannot split a loop over groups among devices"
    is_native = problem.groups and target.platform == "tpu"
    return "a TPU's own ragged dot is faster than a loop over groups" if is_native else None


def with_groups(backend: Backend) -> Backend:
    """A back end of dense GEMMs, as one that runs ragged dots too."""

    def method(problem: GemmProblem, target: Target) -> Method:
        dense = backend.method(problem, target)
        return over_tiles(dense) if problem.groups else dense

    def slower(problem: GemmProblem, target: Target) -> str | None:
        return why_no_loop(problem, target) or backend.slower(problem, target)

    return dataclasses.replace(backend, method=method, slower=slower)
