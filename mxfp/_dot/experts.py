"""A layer of experts, as one MLP of ragged dots between gathering tokens and summing their rows.

A routing weight multiplies the activation. So its gradient is a sum over the hidden width, and
needs none of the experts' outputs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mxfp._dot.assignment import Assignment
from mxfp._dot.mlp import Activation, Mlp, derivative_of, mlp_product
from mxfp._dot.plan import Dot, Options
from mxfp._dot.shards import Local, Split, must_split
from mxfp._numerics.producers import Producer, value_of
from mxfp._ops.sharding import meshes
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Labels, Shard

Function = Callable[[jax.Array, jax.Array], jax.Array]


class Arrays(NamedTuple):
    """A layer's arguments besides its matrices. The floats but `weights` have one dtype."""

    x: jax.Array
    ids: jax.Array
    weights: jax.Array
    gate_bias: jax.Array | None
    up_bias: jax.Array | None
    down_bias: jax.Array | None

    @property
    def is_biased(self) -> tuple[bool, bool]:
        return self.gate_bias is not None, self.up_bias is not None

    @property
    def hidden_biases(self) -> list[jax.Array]:
        return [x for x in (self.gate_bias, self.up_bias) if x is not None]


def hidden_rows(
    activation: Function, is_biased: Sequence[bool], gate: Any, up: Any, weight: Any, *biases: Any
) -> jax.Array:
    """Only those of gate and up that are biased have an entry in `biases`."""
    unused, pairs = iter(biases), zip((gate, up), is_biased, strict=True)
    hidden = activation(*(x + next(unused) if flag else x for x, flag in pairs))
    if jnp.shape(hidden) != gate.shape:
        raise ValueError(
            f"activation gives the shape {jnp.shape(hidden)} for a gate and an up of {gate.shape}. "
            "It must give one array of their shape."
        )
    return (hidden.astype(jnp.float32) * weight).astype(gate.dtype)


def translate(activation: Function, arrays: Arrays, hidden: int) -> Activation | None:
    """`hidden_rows` as a kernel runs it, if one can."""
    function = functools.partial(hidden_rows, activation, arrays.is_biased)
    shape = arrays.ids.size, hidden
    own, wide = (jax.ShapeDtypeStruct(shape, each) for each in (arrays.x.dtype, jnp.float32))
    types = own, own, wide, *[own] * sum(arrays.is_biased)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        found = Producer.of(function, *types)
        backward = found and derivative_of(function, own, *types)
    return Activation(found, backward) if found and backward else None


def add_bias(y: jax.Array, assignment: Assignment, weights: jax.Array, bias: Any) -> jax.Array:
    """`weights` are by row."""
    if bias is None:
        return y
    rows = assignment.by_expert(bias).astype(jnp.float32) * weights
    return y + assignment.to_tokens(rows).astype(y.dtype)


def _plans(x: jax.Array, rows: int, dots: Sequence[Local]) -> tuple[Dot, ...]:
    def plan(width: int, dot: Local) -> Dot:
        return Dot.of(dot.options, jax.ShapeDtypeStruct((rows, width), x.dtype), dot.weight)

    gate, up = (plan(x.shape[1], dot) for dot in dots[:2])
    return gate, up, plan(gate.out.shape[1], dots[2])


def _whole_layer(activation: Activation, arrays: Arrays, dots: Sequence[Local]) -> jax.Array:
    plans = _plans(arrays.x, arrays.ids.size, dots)
    assignment = Assignment.of(arrays.ids, len(value_of(dots[0].weight)))
    weights, inputs = assignment.by_row(arrays.weights), (arrays.x, arrays.x, None)
    operands = [dot.operands(x, assignment.sizes) for x, dot in zip(inputs, dots, strict=True)]
    vectors = [weights, *(bias[:, None] for bias in arrays.hidden_biases)]
    y = mlp_product(Mlp(plans, activation, has_policy=False), operands, vectors, assignment)
    return add_bias(y, assignment, weights, arrays.down_bias)


@dataclasses.dataclass(frozen=True)
class _OnADevice:
    """It skips the choices of other devices' experts."""

    activation: Activation

    def __call__(self, shard: Shard, given: Any, dots: list[Local]) -> jax.Array:
        arrays = Arrays(*given)
        arrays = arrays._replace(ids=jnp.maximum(arrays.ids, -1) - shard.positions(["experts"])[0])
        if (bias := arrays.down_bias) is not None:
            arrays = arrays._replace(down_bias=jnp.where(shard.positions(["hidden"])[0], 0, bias))
        return _whole_layer(self.activation, arrays, dots)


@jax.jit(static_argnums=(0, 1))
def experts_product(
    activation: Activation, options: tuple[Options, ...], arrays: Arrays, matrices: Any, key: Any
) -> jax.Array:
    """`options` and `matrices` are those of gate, up and down."""
    dots = [Local(each, w, key) for each, w in zip(options, matrices, strict=True)]
    plans, x = _plans(arrays.x, arrays.ids.size, dots), arrays.x
    if not must_split(plans[0]):
        return _whole_layer(activation, arrays, dots)
    by_token, hidden = Labels(["tokens", None]), Labels(["experts", "hidden"])
    split = Split(
        _OnADevice(activation),
        labels=(by_token, by_token, by_token, hidden, hidden, Labels(["experts", None])),
        result=Result(x.shape, x.dtype, by_token, meshes.sharding_of(x).spec),
        dots=plans,
        widths=((None, "hidden"), (None, "hidden"), ("hidden", None)),
    )
    return split(arrays, matrices, key)
