"""One or two dots of an input, an elementwise activation of their products, and a dot of that.

The GEMM before the activation applies it, and the GEMM of the last dot's input gradient applies its
derivative. Each also measures the columns of what it writes, which the next quantizing pass needs.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from mxfp import _compat
from mxfp._dot import remat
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
from mxfp.backends.problem import Epilogue, Output


class Activation(NamedTuple):
    """A function of the products, and then of vectors with an entry for each of their columns.

    Attributes:
      derivative: gives a cotangent for each of those from the result's and from them.
    """

    function: Producer
    derivative: Producer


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
    is_measured = (step := dot.gradients[1]) and step.uses[use].needs_amax
    return [Output(number), *[Output(number, is_amax=True)] * bool(is_measured)]


def _activated(mlp: Mlp, lhs: Quantized, rhs: Quantized, products: Any, vectors: Any) -> list[Any]:
    """The last of the first dots: its product, the activation, and if needed that one's amax."""
    (*_, dot, last), function = mlp.dots, mlp.activation.function
    both = dataclasses.replace(function, outputs=(len(products), *function.outputs))
    outputs = Output(0), *_outputs(1, last, 1)
    epilogue = Epilogue((*products, *vectors), both, len(products), outputs)
    product, *others = multiply_then(dot.forward, lhs.now, rhs.now, epilogue)
    # For a policy around the wrapper, which would otherwise run the GEMM again.
    hidden, *amax = (remat.as_a_dot(x, 0) for x in others)
    return [product, hidden, *checkpoint_name(amax, remat.AMAX)]


def _forward(mlp: Mlp, operands: Sequence[Operands], vectors: Any, save: bool) -> tuple[Any, Any]:
    """The last dot's operands lack their lhs."""
    *first, last = mlp.dots
    lhs, products, residuals = quantize(first[0], operands[0], 0, save), list[Any](), []

    def record(dot: Dot, operands: Operands, product: jax.Array, *quantized: Any) -> jax.Array:
        if save:
            product, saved = for_backward(dot, operands, product, quantized)
            residuals.append(saved)
        return product

    for dot, own in zip(first, operands, strict=False):
        rhs, made = quantize(dot, own, 1, save), list[Any]()
        if len(products) < len(first) - 1 or mlp.has_policy:
            product = multiply(dot, lhs, rhs, None)
        else:
            product, *made = _activated(mlp, lhs, rhs, products, vectors)
        products.append(record(dot, own, product, lhs, rhs))
    hidden, *amax = made or [Produced.by(mlp.activation.function, *products, *vectors)]
    own = operands[-1]._replace(lhs=hidden)
    lhs, rhs = quantize(last, own, 0, save, *amax), quantize(last, own, 1, save)
    result = record(last, own, multiply(last, lhs, rhs, None), lhs, rhs)
    return result, (residuals, products, vectors)


def _operands(x: Any, weights: Any, others: Any) -> list[Operands]:
    return [joined(x, w, other) for w, other in zip(weights, others, strict=True)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(mlp: Mlp, x: Any, weights: Any, vectors: Any, others: Any) -> jax.Array:
    return _forward(mlp, _operands(x, weights, others), vectors, False)[0]


def _forward_rule(mlp: Mlp, *primals: Any) -> tuple[jax.Array, Any]:
    x, weights, vectors, others = read_primals(primals, {"rhs": primals[1]})
    return _forward(mlp, _operands(x, weights, others), vectors, True)


def _backward_rule(mlp: Mlp, saved: Any, cotangent: Any) -> tuple[Any, ...]:
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    (*first, last), (residuals, products, vectors) = mlp.dots, saved
    derivative = mlp.activation.derivative
    # A bias has the very cotangent of its product.
    numbers = [derivative.outputs.index(x) for x in derivative.outputs]
    wanted = [x for i, dot in zip(numbers, first, strict=False) for x in _outputs(i, dot, 0)]
    outputs = tuple(dict.fromkeys([*wanted, *map(Output, numbers)]))
    epilogue = Epilogue((*products, *vectors), derivative, 0, outputs)
    results, by_last = gradients(
        last.gradients, last.out_axes, residuals[-1], cotangent, None, epilogue
    )
    found, pairs = dict(zip(outputs, results, strict=True)), []
    for dot, own, i in zip(first, residuals, numbers, strict=False):
        amax = found.get(Output(i, is_amax=True))
        pairs.append(gradients(dot.gradients, dot.out_axes, own, found[Output(i)], amax))
    by_x, by_weights = zip(*pairs, strict=True)
    by_vectors = [
        found[Output(i)].sum(range(vector.ndim - 1), keepdims=True)
        for vector, i in zip(vectors, numbers[len(first) :], strict=True)
    ]
    return functools.reduce(jnp.add, by_x), [*by_weights, by_last], by_vectors, None


_product.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


@jax.jit(static_argnums=0)
def mlp_product(mlp: Mlp, x: Any, weights: Any, vectors: Any, key: jax.Array | None) -> jax.Array:
    inputs: Any = [*[x] * (len(weights) - 1), None]
    operands = (Operands(*pair, key) for pair in zip(inputs, weights, strict=True))
    (x, *_), weights, others = zip(*map(differentiated, mlp.dots, operands), strict=True)
    arrays = x, list(weights), vectors
    return tag(_product(mlp, *_compat.vary_like(arrays, arrays), others), OWN_DOT)
