"""One or two dots of an input, an elementwise activation of their products, and a dot of that.

Apart, these pass over the hidden array in memory three more times than they must. Together, the
GEMM before the activation measures the columns that the last dot will quantize, and the GEMM of
that dot's input gradient applies the activation's derivative, and measures its results too.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from mxfp import _compat
from mxfp._dot import remat
from mxfp._dot.epilogue import multiply_then, takes_epilogue
from mxfp._dot.gradient import (
    OWN_DOT,
    Operands,
    differentiated,
    for_backward,
    gradients,
    joined,
    multiply,
    quantize,
    read_primals,
)
from mxfp._dot.plan import Dot, Options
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
    """The plans of the dots, of which the last reads the activation."""

    dots: tuple[Dot, ...]
    activation: Activation

    @classmethod
    def of(
        cls, options: Sequence[Options], activation: Activation, x: Any, weights: Any, vectors: Any
    ) -> "Mlp":
        first = [Dot.sharded(o, x, w) for o, w in zip(options[:-1], weights, strict=False)]
        products = [dot.out for dot in first]
        hidden = Produced(products[0], (*products, *vectors), activation.function)  # type: ignore[arg-type]
        return cls((*first, Dot.sharded(options[-1], hidden, weights[-1])), activation)

    @property
    def can_fuse(self) -> bool:
        """On a mesh, an epilogue would keep the devices from sharing K."""
        *first, last = self.dots
        if (
            last.placement.may_be_sharded
            or len({(shareable_uses(d), d.producers[0]) for d in first}) > 1
        ):
            return False
        if not all(map(shareable_uses, self.dots)) or last.producers[0] is None:
            return False
        return all(step and takes_epilogue(step) for step in (first[-1].forward, last.gradients[0]))


def _needs_amax(dot: Dot, use: int) -> bool:
    """Of the columns of the cotangent (0) or of the input (1), for the weight's gradient."""
    return (step := dot.gradients[1]) is not None and step.uses[use].needs_amax


def _forward(mlp: Mlp, operands: Sequence[Operands], vectors: Any, save: bool) -> tuple[Any, Any]:
    """The last dot's operands lack their lhs."""
    (*first, last), function = mlp.dots, mlp.activation.function
    lhs, products, residuals, amax = quantize(first[0], operands[0], 0, save), [], [], None

    def record(dot: Dot, operands: Operands, product: jax.Array, *quantized: Any) -> jax.Array:
        if save:
            product, saved = for_backward(dot, operands, product, quantized)
            residuals.append(saved)
        return product

    for dot, own in zip(first, operands, strict=False):
        rhs = quantize(dot, own, 1, save)
        if save and len(products) == len(first) - 1 and _needs_amax(last, 1):
            both = dataclasses.replace(function, outputs=(len(products), *function.outputs))
            epilogue = Epilogue(
                (*products, *vectors), both, len(products), (Output(0), Output(1, True))
            )
            product, amax = multiply_then(dot.forward, lhs.now, rhs.now, epilogue)
            # A policy that saves the product must save this too, or the GEMM would run again.
            amax = remat.as_a_dot(checkpoint_name(amax, remat.AMAX), 0)
        else:
            product = multiply(dot, lhs, rhs, None)
        products.append(record(dot, own, product, lhs, rhs))
    own = operands[-1]._replace(lhs=Produced.by(function, *products, *vectors))
    lhs, rhs = quantize(last, own, 0, save, amax), quantize(last, own, 1, save)
    return record(last, own, multiply(last, lhs, rhs, None), lhs, rhs), (
        residuals,
        products,
        vectors,
    )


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
    numbers = [
        derivative.outputs.index(x) for x in derivative.outputs
    ]  # A bias shares its product's.
    wanted = [
        *map(Output, numbers),
        *(Output(i, True) for i, dot in zip(numbers, first, strict=False) if _needs_amax(dot, 0)),
    ]
    epilogue = Epilogue((*products, *vectors), derivative, 0, tuple(dict.fromkeys(wanted)))
    results, by_last = gradients(
        last.gradients, last.out_axes, residuals[-1], cotangent, epilogue=epilogue
    )
    found = dict(zip(epilogue.outputs, results, strict=True))
    pairs = [
        gradients(
            dot.gradients, dot.out_axes, own, found[Output(i)], (None, found.get(Output(i, True)))
        )
        for dot, own, i in zip(first, residuals, numbers, strict=False)
    ]
    by_x, by_weights = zip(*pairs, strict=True)
    by_vectors = [
        found[Output(i)].sum(range(v.ndim - 1), keepdims=True)
        for v, i in zip(vectors, numbers[len(first) :], strict=True)
    ]
    return functools.reduce(lax.add, by_x), [*by_weights, by_last], by_vectors, None


_product.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


@jax.jit(static_argnums=0)
def mlp_product(mlp: Mlp, x: Any, weights: Any, vectors: Any, key: jax.Array | None) -> jax.Array:
    inputs = [*[x] * (len(weights) - 1), None]
    operands = (Operands(*pair, key) for pair in zip(inputs, weights, strict=True))
    (x, *_), weights, others = zip(*map(differentiated, mlp.dots, operands), strict=True)
    arrays = x, list(weights), vectors
    return tag(_product(mlp, *_compat.vary_like(arrays, arrays), others), OWN_DOT)
