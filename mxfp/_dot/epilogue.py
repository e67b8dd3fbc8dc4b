"""A GEMM whose product goes through an elementwise function before it reaches memory."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._dot.gemm import Gemm, contraction, signature
from mxfp._dot.plan import Step
from mxfp._dot.residual import Residual
from mxfp._numerics.producers import Producer
from mxfp._ops.operation import Route
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Blocks, Labels, Shard
from mxfp.backends.problem import Epilogue, Output

MOST_TILES = 2  # Of the arrays that an epilogue reads whole.


def _runs_in_kernel(route: Route, shard: Shard | None = None) -> bool:
    return route.problem.tree.out_dtype == jnp.bfloat16 and route.choice(shard).method.has_epilogue


def takes_epilogue(step: Step) -> bool:
    """Whether its back end runs one in the GEMM's own kernel."""
    axes, last = step.gemm.axes, len(step.gemm.shape) - 1
    is_in_order = not (step.swapped or axes.batch) and axes.contracted == (last,)
    return is_in_order and _runs_in_kernel(step.gemm.route)


@dataclasses.dataclass(frozen=True)
class _Finished:
    """What a device does with its shards. An output is None once it has turned out to be unused."""

    gemm: Gemm
    producer: Producer
    position: int
    outputs: tuple[Output | None, ...]

    @property
    def route(self) -> object:
        return self.gemm.route

    @property
    def summary(self) -> str:
        return f"{self.gemm.summary}, then {self.producer}"

    def keeping(self, flags: Sequence[bool]) -> "_Finished":
        is_kept = iter(flags)
        outputs = tuple(x if x and next(is_kept) else None for x in self.outputs)
        return dataclasses.replace(self, outputs=outputs)

    @jax.named_scope("gemm")
    def __call__(
        self, shard: Shard, lhs: Residual, rhs: Residual, inputs: Any, sizes: jax.Array | None
    ) -> list[jax.Array]:
        gemm, outputs = self.gemm, tuple(filter(None, self.outputs))
        flat = tuple(gemm.axes.flatten(x) if x.ndim == len(gemm.shape) else x for x in inputs)
        epilogue = Epilogue(flat, self.producer, self.position, outputs)
        route, arrays = gemm.route_on(shard), gemm.arrays(shard, lhs, rhs, sizes)
        wanted = {(self.producer.outputs[number], kind) for number, kind in outputs}
        if _runs_in_kernel(route, shard) and wanted != {(self.position, "whole")}:
            results = route.solve(shard, **arrays, epilogue=epilogue)
        else:
            results = epilogue.by_xla(route.solve(shard, **arrays), arrays.get("groups"))
        names = gemm.axes.names("bmn")
        shape, rows = shard.shape(gemm.shape, Labels(names)), shard.mesh_axes(names[:-1])

        def unflatten(output: Output, x: jax.Array) -> jax.Array:
            x = lax.pmax(x, rows) if rows and output.kind == "amax" else x
            return gemm.axes.unflatten(x, _shape_of(output, shape))

        return list(map(unflatten, outputs, results))


def _shape_of(output: Output, product: tuple[int, ...]) -> tuple[int, ...]:
    *rows, columns = product
    shapes = {"whole": product, "amax": (*[1] * len(rows), columns), "sum": (*rows, 1)}
    return shapes[output.kind]


def multiply_then(
    step: Step, lhs: Residual, rhs: Residual, sizes: jax.Array | None, epilogue: Epilogue
) -> list[jax.Array]:
    """The epilogue's outputs. They and its inputs have the product's axes, or 1 for some.

    In a ragged dot, an input that has a vector for each group has one more axis in front.
    """
    gemm, (labels, extents) = step.gemm, signature(lhs, rhs)
    names, k = gemm.axes.names("bmn"), contraction(lhs)

    def result(output: Output) -> Result:
        if output.kind == "whole":
            return Result(gemm.shape, gemm.route.problem.tree.out_dtype, Labels(names), gemm.spec)
        return Result(_shape_of(output, gemm.shape), np.dtype(np.float32), Labels(names))

    with jax.named_scope(gemm.name):
        return gemm.route.operation.primitive(
            _Finished(gemm, epilogue.producer, epilogue.position, epilogue.outputs),
            (lhs, rhs, epilogue.inputs, sizes),
            (
                *labels,
                [Labels((None, *names)[-x.ndim :]) for x in epilogue.inputs],
                None if sizes is None else Labels([None]),
            ),
            list(map(result, epilogue.outputs)),
            sizes=extents,
            whole=[Blocks(k, math.prod(extents[name] for name in k))],  # It needs whole sums.
            xla_partitions=sizes is not None,
        )
