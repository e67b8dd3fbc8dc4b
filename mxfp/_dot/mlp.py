"""One or two dots of an input, an elementwise activation of their products, and a dot of that.

The GEMM before the activation applies it, and the GEMM of the last dot's input gradient applies its
derivative. Each also measures the columns of what it writes, which the next quantizing pass needs.
In a layer of experts the dots are ragged, and an `Assignment` gathers their rows from the tokens.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from mxfp import _compat
from mxfp._dot import remat
from mxfp._dot.assignment import Assignment
from mxfp._dot.epilogue import multiply_then, takes_epilogue
from mxfp._dot.gradient import (
    OWN_DOT,
    Operands,
    Quantized,
    differentiated,
    for_backward,
    gradients,
    joined,
    multiply,
    quantize,
    read_primals,
)
from mxfp._dot.plan import Dot
from mxfp._dot.sharing import shareable_uses
from mxfp._jaxpr.tags import tag
from mxfp._numerics.producers import Produced, Producer
from mxfp.backends.groups import Groups
from mxfp.backends.problem import Epilogue, Output


class Activation(NamedTuple):
    """A function of the products, and then of vectors, which are as an `Epilogue`'s inputs.

    Attributes:
      derivative: gives a cotangent for each of those from the result's and from them.
    """

    function: Producer
    derivative: Producer


def derivative_of(function: Callable[..., jax.Array], result: Any, *types: Any) -> Producer | None:
    """An `Activation`'s, if a kernel can run it, from the types of its result and its inputs."""

    def derivative(cotangent: jax.Array, *inputs: jax.Array) -> Any:
        return jax.vjp(function, *inputs)[1](cotangent)

    return Producer.of(derivative, result, *types)


@dataclasses.dataclass(frozen=True)
class Mlp:
    """The plans of the dots, of which the last reads the activation.

    Attributes:
      has_policy: a checkpoint may save the products. To recompute the activation from those, it
        must not have to run a GEMM again, so the quantizing pass applies it.
    """

    dots: tuple[Dot, ...]
    activation: Activation
    has_policy: bool


def can_fuse(dots: Sequence[Dot]) -> bool:
    *first, last = dots
    # On a mesh, an epilogue would keep the devices from sharing K.
    if last.placement.may_be_sharded or last.is_empty or not takes_epilogue(first[-1].forward):
        return False
    is_shared = len({(shareable_uses(dot), dot.producers[0]) for dot in first}) == 1
    if not (is_shared and all(map(shareable_uses, dots))):
        return False
    return (step := last.gradients[0]) is not None and takes_epilogue(step)


def _outputs(number: int, dot: Dot, use: int) -> list[Output]:
    """An array that `dot`'s weight gradient reads: as the cotangent (0) or as the input (1)."""
    step = None if dot.options.ragged else dot.gradients[1]
    return [Output(number), *[Output(number, "amax")] * bool(step and step.uses[use].needs_amax)]


def _activated(mlp: Mlp, operands: Any, sizes: Any, products: Any, vectors: Any) -> list[Any]:
    """The last of the first dots: its product, the activation, and if needed that one's amax."""
    (*_, dot, last), function = mlp.dots, mlp.activation.function
    both = dataclasses.replace(function, outputs=(len(products), *function.outputs))
    outputs = Output(0), *_outputs(1, last, 1)
    epilogue = Epilogue((*products, *vectors), both, len(products), outputs)
    product, *others = multiply_then(dot.forward, operands[0].now, operands[1].now, sizes, epilogue)
    # For a policy around the wrapper, which would otherwise run the GEMM again.
    hidden, *amax = (remat.as_a_dot(x, 0) for x in others)
    return [product, hidden, *checkpoint_name(amax, remat.AMAX)]


def _forward(
    mlp: Mlp,
    save: bool,
    x: Any,
    weights: Any,
    vectors: Any,
    others: Any,
    assignment: Assignment | None,
) -> tuple[Any, Any]:
    *first, last = mlp.dots
    x, sizes = assignment.take(x) if assignment else x, others[0].sizes
    operands = [joined(x, w, other) for w, other in zip(weights, others, strict=True)]
    products, residuals, inputs = list[Any](), [], dict[Any, Quantized]()

    def record(dot: Dot, operands: Operands, product: jax.Array, *quantized: Any) -> jax.Array:
        if save:
            product, saved = for_backward(dot, operands, product, quantized)
            residuals.append(saved)
        return product

    for dot, own in zip(first, operands, strict=False):
        if (rounding := shareable_uses(dot) or dot) not in inputs:
            inputs[rounding] = quantize(dot, own, 0, save)
        pair, made = (inputs[rounding], quantize(dot, own, 1, save)), list[Any]()
        if len(products) < len(first) - 1 or mlp.has_policy:
            product = multiply(dot, *pair, sizes)
        else:
            product, *made = _activated(mlp, pair, sizes, products, vectors)
        products.append(record(dot, own, product, *pair))
    hidden, *amax = made or [Produced.by(mlp.activation.function, *products, *vectors)]
    own = operands[-1]._replace(lhs=hidden)
    pair = quantize(last, own, 0, save, *amax), quantize(last, own, 1, save)
    result = record(last, own, multiply(last, *pair, sizes), *pair)
    saved = residuals, products, vectors, assignment
    return assignment.combine(result) if assignment else result, saved


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(mlp: Mlp, *arrays: Any) -> jax.Array:
    return _forward(mlp, False, *arrays)[0]


def _forward_rule(mlp: Mlp, *primals: Any) -> tuple[jax.Array, Any]:
    return _forward(mlp, True, *read_primals(primals, {"a weight": primals[1]}))


def _by_vector(vector: jax.Array, cotangent: jax.Array, assignment: Assignment | None) -> jax.Array:
    if cotangent.shape == vector.shape:
        return cotangent.astype(vector.dtype)
    if assignment:
        return Groups(assignment.sizes, len(cotangent)).sum(cotangent)[:, None]
    return cotangent.sum(range(vector.ndim - 1), keepdims=True)


def _backward_rule(mlp: Mlp, saved: Any, cotangent: Any) -> tuple[Any, ...]:
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None, None
    (*first, last), (residuals, products, vectors, assignment) = mlp.dots, saved
    derivative, by_rows = mlp.activation.derivative, (*products[0].shape[:-1], 1)
    # A bias has the very cotangent of its product.
    numbers = [derivative.outputs.index(x) for x in derivative.outputs]
    wanted = [x for i, dot in zip(numbers, first, strict=False) for x in _outputs(i, dot, 0)]
    of_vectors = [
        Output(i, "sum" if vector.shape == by_rows else "whole")
        for vector, i in zip(vectors, numbers[len(first) :], strict=True)
    ]
    outputs = tuple(dict.fromkeys([*wanted, *of_vectors]))
    epilogue = Epilogue((*products, *vectors), derivative, 0, outputs)
    cotangent = assignment.take(cotangent) if assignment else cotangent
    results, by_last = gradients(
        last.gradients, last.out_axes, residuals[-1], cotangent, None, epilogue
    )
    found, pairs = dict(zip(outputs, results, strict=True)), []
    # Rows are several times the tokens, so it pays to write their gradient only once.
    joins = assignment is not None and first[0] == first[1]
    for dot, own, i in zip(first, residuals, numbers, strict=False):
        amax = found.get(Output(i, "amax"))
        pairs.append(
            gradients(dot.gradients, dot.out_axes, own, found[Output(i)], amax, postpones=joins)
        )
    by_x, by_weights = zip(*pairs, strict=True)
    if joins and assignment and (step := first[0].gradients[0]):
        by_x = (step.gemm.multiply(*by_x[0], assignment.sizes, *by_x[1]),)
    by_vectors = [
        _by_vector(vector, found[output], assignment)
        for vector, output in zip(vectors, of_vectors, strict=True)
    ]
    total = assignment.combine(*by_x) if assignment else functools.reduce(jnp.add, by_x)
    return total, [*by_weights, by_last], by_vectors, None, None


_product.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


@jax.jit(static_argnums=0)
def mlp_product(
    mlp: Mlp, operands: Sequence[Operands], vectors: Any, assignment: Assignment | None = None
) -> jax.Array:
    """The last of the dots' `operands` has no lhs."""
    (x, *_), weights, others = zip(*map(differentiated, mlp.dots, operands), strict=True)
    arrays = x, list(weights), list(vectors)
    product = _product(mlp, *_compat.vary_like(arrays, (arrays, others)), others, assignment)
    return tag(product, OWN_DOT)
