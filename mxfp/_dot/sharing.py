"""Quantizes an input once for all the dots that read it, such as those of q, k and v.

On one device XLA would merge the equal kernels by itself. On a mesh it does not.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from mxfp._dot import remat
from mxfp._dot.gradient import (
    Operands,
    Quantized,
    jitted_with_vjp,
    multiply,
    quantize,
    quantize_and_multiply,
)
from mxfp._dot.operands import Use, quantize_for
from mxfp._dot.plan import Dot, Options, Tensor
from mxfp._numerics.producers import Produced, value_of
from mxfp._numerics.qtensor import QTensor


def shareable_uses(dot: Dot) -> tuple[Use, ...]:
    """The uses of lhs, for the product and for rhs's gradient, if other dots can share them."""
    options = dot.options
    # A back end that was named may refuse a gradient which nobody is going to ask for.
    if options.backend != "auto" or options.ragged or options.recipe.straight_through:
        return ()
    if dot.is_empty or isinstance(dot.types.tree[0], QTensor):
        return ()
    uses = dot.forward.uses[0], *(step.uses[1] for step in dot.gradients[1:] if step)
    return uses if all(use.quantizer and not use.quantizer.stochastic for use in uses) else ()


def _quantize(lhs: jax.Array | Produced, uses: tuple[Use, ...]) -> Quantized:
    with jax.named_scope("quantize_lhs"):
        now, *saved = quantize_for(lax.stop_gradient(lhs), uses, [None] * len(uses), None)
    return Quantized(now, *checkpoint_name(saved, remat.OPERANDS[0]))


def _from_shared(
    dot: Dot, operands: Operands, save: bool, lhs: Quantized
) -> tuple[jax.Array, Sequence[Quantized]]:
    """The `Forward` of a dot whose lhs has been quantized already."""
    rhs = quantize(dot, operands, 1, save)
    return multiply(dot, lhs, rhs, operands.sizes), (lhs, rhs)


@jax.jit(static_argnums=0)
def shared_products(
    options: tuple[Options, ...],
    lhs: Tensor | Produced,
    weights: Sequence[Tensor | Produced],
    key: jax.Array | None,
) -> list[jax.Array]:
    """`lhs` times each weight. Dots that round it alike round it together."""

    @functools.cache  # Planning is slow, and experts are alike.
    def rounding(dot: Dot) -> Any:
        uses = shareable_uses(dot)
        return uses and (uses, dot.producers[0])

    @functools.cache
    def quantized(uses: tuple[Use, ...], producer: Hashable) -> Quantized:
        source: Any = lhs if producer else value_of(lhs)
        return _quantize(source, uses)

    def product(options: Options, rhs: Tensor | Produced) -> jax.Array:
        if how := rounding(Dot.of(options, lhs, rhs)):
            return jitted_with_vjp(_from_shared, options, Operands(lhs, rhs, key), quantized(*how))
        return jitted_with_vjp(quantize_and_multiply, options, Operands(lhs, rhs, key))

    return list(map(product, options, weights))
