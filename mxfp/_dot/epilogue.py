"""A GEMM whose product goes through an elementwise function before it reaches memory."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._dot.gemm import Gemm, contraction, signature
from mxfp._dot.plan import Step
from mxfp._dot.residual import Residual
from mxfp._numerics.producers import Producer
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Blocks, Labels, Shard
from mxfp.backends.problem import Epilogue, Output

MOST_TILES = 2  # Of the arrays that an epilogue reads whole.


def takes_epilogue(step: Step) -> bool:
    """Whether its back end runs one in the GEMM's own kernel."""
    gemm = step.gemm
    is_in_order = not (step.swapped or gemm.axes.batch) and gemm.axes.contracted == (
        len(gemm.shape) - 1,
    )
    is_narrow = gemm.route.problem.tree.out_dtype == jnp.bfloat16
    return is_in_order and is_narrow and gemm.route.choice().method.has_epilogue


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
        self, shard: Shard, lhs: Residual, rhs: Residual, inputs: Sequence[jax.Array]
    ) -> list[jax.Array]:
        gemm, outputs = self.gemm, tuple(filter(None, self.outputs))
        epilogue = Epilogue(
            tuple(map(gemm.axes.flatten, inputs)), self.producer, self.position, outputs
        )
        operands, names = gemm.operands(shard, lhs, rhs), gemm.axes.names("bmn")
        numbers = {self.producer.outputs[output.number] for output in outputs}
        is_plain = numbers == {self.position} and not any(output.is_amax for output in outputs)
        if gemm.route.choice(shard).method.has_epilogue and not is_plain:
            results = gemm.route.solve(shard, **operands, epilogue=epilogue)
        else:
            results = epilogue.by_xla(gemm.route.solve(shard, **operands))
        shape, rows = shard.shape(gemm.shape, Labels(names)), shard.mesh_axes(names[:-1])

        def unflatten(output: Output, x: jax.Array) -> jax.Array:
            if not output.is_amax:
                return gemm.axes.unflatten(x, shape)
            return (lax.pmax(x, rows) if rows else x).reshape(_of_columns(shape))

        return list(map(unflatten, outputs, results))


def _of_columns(shape: Sequence[int]) -> tuple[int, ...]:
    return *[1] * (len(shape) - 1), shape[-1]


def multiply_then(step: Step, lhs: Residual, rhs: Residual, epilogue: Epilogue) -> list[jax.Array]:
    """The epilogue's outputs. They and its inputs have the product's axes, or 1 for some."""
    gemm, (labels, sizes) = step.gemm, signature(lhs, rhs)
    names, k = Labels(gemm.axes.names("bmn")), contraction(lhs)
    whole = Result(gemm.shape, np.dtype(jnp.bfloat16), names, gemm.spec)
    amax = Result(_of_columns(gemm.shape), np.dtype(np.float32), names)
    with jax.named_scope(gemm.name):
        return gemm.route.operation.primitive(
            _Finished(gemm, epilogue.producer, epilogue.position, epilogue.outputs),
            (lhs, rhs, epilogue.inputs),
            (*labels, [names] * len(epilogue.inputs)),
            [amax if output.is_amax else whole for output in epilogue.outputs],
            sizes=sizes,
            whole=[Blocks(k, int(np.prod([sizes[name] for name in k])))],  # It needs whole sums.
        )
