"""A dot whose product is logits, of which a loss needs only the label's and the others' logsumexp.

The logits are kept as the GEMM wrote them, and the pass that quantizes their gradient computes it
from them. The label's term would dwarf the rest of that gradient, so it is left out, and joins the
operands' gradients as a gather and a scatter.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from mxfp import _compat
from mxfp._dot.gradient import (
    OWN_DOT,
    Operands,
    differentiated,
    for_backward,
    gradients,
    joined,
    quantize_and_multiply,
    read_primals,
)
from mxfp._dot.plan import Dot, Options, Tensor
from mxfp._dot.recipes import Recipe
from mxfp._jaxpr.tags import tag
from mxfp._numerics.formats import FORMATS, Quantizer
from mxfp._numerics.producers import Produced, Producer
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.sharding import meshes
from mxfp._ops.sharding.call import Result
from mxfp._ops.sharding.labels import Labels, Shard
from mxfp._ops.sharding.primitive import Primitive

_SPLIT = Primitive("split_logits")
_F32 = np.dtype(np.float32)
_BY_ROWS = {Quantizer("mxfp8"), Quantizer("fp8")}
_SAFE_EXPONENT = 60  # Float32 sums such exponentials, and those of the tail below them.


class Split(NamedTuple):
    """Each token's logits, in float32. A label outside the vocabulary has the logit -inf."""

    label: jax.Array
    others: jax.Array  # The logsumexp of all but the label's.


def keeps_narrow(dot: Dot) -> bool:
    """Whether the logits are bf16, and the back end writes no float32 product on its way."""
    choice, problem = dot.forward.gemm.route.choice(), dot.forward.gemm.route.problem.tree
    platform = choice.target.platform
    is_direct = choice.backend.opaque or platform == "tpu" or not problem.formats
    return dot.out.dtype == jnp.bfloat16 and is_direct and platform != "cpu"


def rounds_in_blocks(dot: Dot) -> bool:
    """Whether the logits' gradient is rounded to `fp8_block`, in place of the recipe's format.

    A back end with one scale a row would lose the softmax's tail, or slow down to keep it.
    """
    recipe, layout = dot.options.recipe, dot.forward.gemm.route.choice().backend.layout
    entries = *recipe.grad_input, *recipe.grad_weight
    is_plain = _BY_ROWS.issuperset(entries) and not recipe.hadamard
    scales_rows = layout is not None and layout.folds(FORMATS["mxfp8"])
    return is_plain and scales_rows and not dot.options.highest


def _in_blocks(recipe: Recipe) -> Recipe:
    pairs = ("fp8_block", recipe.grad_input[1]), (recipe.grad_weight[0], "fp8_block")
    return Recipe(recipe.forward, *pairs, fast_accumulate=recipe.fast_accumulate)


def _capped(logits: jax.Array, softcap: float | None) -> jax.Array:
    wide = logits.astype(jnp.float32)
    if softcap is None:
        return wide
    return jnp.where(wide == -jnp.inf, wide, softcap * jnp.tanh(wide / softcap))


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(x), 0, x)


def _logsumexp(logits: jax.Array, guess: jax.Array, softcap: float | None) -> jax.Array:
    """With a `guess` that is near it, the logits are read only once."""

    def around(center: jax.Array) -> jax.Array:
        return center + jnp.log(jnp.exp(_capped(logits, softcap) - center[..., None]).sum(-1))

    def safely() -> jax.Array:
        return around(_finite(_capped(logits, softcap).max(-1)))

    quick = around(guess)
    return lax.cond(jnp.any(jnp.abs(quick - guess) > _SAFE_EXPONENT), safely, lambda: quick)


@dataclasses.dataclass(frozen=True)
class _SplitLogits:
    """Gives the logits with -inf for the label's, and their `Split`."""

    softcap: float | None

    def __call__(self, shard: Shard, logits: jax.Array, labels: jax.Array) -> Any:
        rows, shared = lax.collapse(logits[None], 0, -1), shard.mesh_axes(["word"])
        words = labels.ravel() - shard.positions(["word"])[0].astype(labels.dtype)
        places = jnp.arange(len(rows)), jnp.where(words < 0, rows.shape[1], words)
        # If XLA put off the gather, it would have to copy the logits for the scatter.
        label = rows.at[places].get(mode="fill", fill_value=-np.inf)
        label, rows = lax.optimization_barrier((label, rows))
        rows = rows.at[places].set(-jnp.inf, mode="drop", unique_indices=True)
        label = _joined_logsumexp(_capped(label, self.softcap), shared)  # One shard has it.
        others = _joined_logsumexp(_logsumexp(rows, _finite(label), self.softcap), shared)
        split = Split(label.reshape(labels.shape), others.reshape(labels.shape))
        return rows.reshape(logits.shape), split


def _joined_logsumexp(x: jax.Array, mesh_axes: tuple[str, ...]) -> jax.Array:
    if not mesh_axes:
        return x
    largest = _finite(lax.pmax(x, mesh_axes))
    return largest + jnp.log(lax.psum(jnp.exp(x - largest), mesh_axes))


def _split(logits: jax.Array, labels: jax.Array, softcap: float | None) -> Any:
    tokens = [f"token{i}" for i in range(labels.ndim)]
    whole, each = Labels([*tokens, "word"]), Result(labels.shape, _F32, Labels(tokens))
    results = Result(logits.shape, logits.dtype, whole), Split._make([each, each])
    run, sizes = _SplitLogits(softcap), {"word": logits.shape[-1]}
    return _SPLIT(run, (logits, labels), (whole, each.labels), results, sizes=sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _split_product(
    dot: Dot, softcap: float | None, lhs: Tensor, rhs: Tensor, others: Operands, labels: jax.Array
) -> Split:
    logits, _ = quantize_and_multiply(dot, joined(lhs, rhs, others), False)
    return _split(logits, labels, softcap)[1]


def _forward_rule(dot: Dot, softcap: float | None, *primals: Any) -> tuple[Split, Any]:
    lhs, rhs, others, labels = read_primals(primals, {"h": primals[0], "table": primals[1]})
    operands = joined(lhs, rhs, others)
    logits, residuals = for_backward(dot, operands, *quantize_and_multiply(dot, operands, True))
    logits, split = _split(logits, labels, softcap)
    return split, (residuals, (lhs, rhs, labels), logits, split)


def _gradient_of_others(
    softcap: float | None, logit: jax.Array, others: jax.Array, factor: jax.Array
) -> jax.Array:
    x = logit.astype(jnp.float32)
    if softcap is None:
        return (factor * lax.exp(x - others)).astype(logit.dtype)
    x = lax.tanh(x * (1 / softcap))  # The label's -inf gets a slope of 0.
    share = lax.exp(jnp.minimum(x * softcap - others, 0))
    return (factor * (1 - lax.square(x)) * share).astype(logit.dtype)


def _rows(table: Tensor, words: jax.Array, is_local: bool) -> jax.Array:
    """In float32, in which the gradients of a frequent word then add up."""
    if isinstance(table, QTensor):
        return table[words].dequantize(jnp.float32)
    if table.dtype == jnp.float32 or not is_local:
        return table.astype(jnp.float32)[words]
    # Summing at each word's first token spares a float32 copy of the table's gradient.
    places = jnp.arange(words.size).reshape(words.shape)
    firsts = jnp.full(len(table), words.size).at[words].min(places)[words]
    return table[words.ravel()].astype(jnp.float32)[firsts]


def _add_label_terms(dot: Dot, dense: Any, operands: Any, factor: jax.Array) -> list[Any]:
    """Adds the gradients of the label's logit, which is taken from the operands as given."""
    (*given, labels), (axis,) = operands, dot.axes[1].free
    is_word = (labels >= 0) & (labels < given[1].shape[axis])

    def logit(floats: Any) -> jax.Array:
        x, table = (old if new is None else new for old, new in zip(given, floats, strict=True))
        x = x.dequantize(jnp.float32) if isinstance(x, QTensor) else x.astype(jnp.float32)
        words = jnp.where(is_word, labels, 0)
        return (x * _rows(table.T if axis else table, words, dot.placement.single_device)).sum(-1)

    floats = [None if isinstance(x, QTensor) else x for x in given]
    (sparse,) = jax.vjp(logit, floats)[1](jnp.where(is_word, factor, 0))
    return jax.tree.map(jnp.add, dense, sparse)


def _backward_rule(dot: Dot, softcap: float | None, saved: Any, cotangent: Any) -> tuple[Any, ...]:
    residuals, operands, logits, split = saved
    by_label, by_others = (
        jnp.zeros_like(split.label) if isinstance(x, SymbolicZero) else x for x in cotangent
    )
    by_token = _finite(split.others)[..., None], by_others[..., None]
    scalars = (jax.ShapeDtypeStruct((), x.dtype) for x in (logits, *by_token))
    producer = Producer.of(functools.partial(_gradient_of_others, softcap), *scalars)
    assert producer is not None
    produced = Produced.by(producer, logits, *by_token)
    through_dot = functools.partial(gradients, dot.gradients, dot.out_axes, residuals)
    if softcap is not None:
        by_label *= 1 - jnp.square(_finite(split.label) / softcap)
    if dot.options.recipe.straight_through:  # Every term must meet the rounded operands.
        own = by_label[..., None].astype(logits.dtype)
        return *through_dot(jnp.where(logits == -jnp.inf, own, produced.value)), None, None
    dense, mesh = through_dot(produced), meshes.mesh_of(logits)
    add: Any = functools.partial(_add_label_terms, dot)
    if mesh.explicit_axes:
        specs = jax.tree.map(lambda x: meshes.sharding_of(x).spec, dense)
        add = meshes.automatically(add, mesh, specs)
    by_lhs, by_rhs = add(dense, operands, by_label)
    # XLA scatters a tied embedding's own gradient in place, unless it sees another scatter here.
    return by_lhs, lax.optimization_barrier(by_rhs), None, None


_split_product.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


@jax.jit(static_argnums=(0, 1))
def split_logits(
    options: Options, softcap: float | None, operands: Operands, labels: jax.Array
) -> Split:
    """Of the product of lhs [..., D] and a matrix, for int32 `labels` [...]."""
    dot = Dot.sharded(options, operands.lhs, operands.rhs)
    if rounds_in_blocks(dot):
        dot = dataclasses.replace(dot, options=options._replace(recipe=_in_blocks(options.recipe)))
    arrays = differentiated(dot, _compat.vary_like(operands, (operands, labels)))
    return Split(*(tag(x, OWN_DOT) for x in _split_product(dot, softcap, *arrays, labels)))
