"""Finds a head whose logits go only into a cross-entropy, and runs the two as `split_logits`.

It knows optax's loss on integer labels, which is `logsumexp` less `take_along_axis`, and
`take_along_axis` of `log_softmax`.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mxfp._dot.softmax import keeps_narrow, rounds_in_blocks, split_logits
from mxfp._jaxpr.equations import Atom, name_of, variables
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import Rewrite
from mxfp._jaxpr.patterns import Match, find_call
from mxfp._models import values
from mxfp._models.matmuls import StandIn
from mxfp._models.rewrite import Scope
from mxfp._numerics.inputs import as_int32
from mxfp._numerics.producers import CAST

_LOGSUMEXP = functools.partial(jax.nn.logsumexp, axis=-1)
_TAKE = functools.partial(jnp.take_along_axis, axis=-1)


class Loss(NamedTuple):
    """The equations from a dot to its loss.

    Attributes:
      results: the label's logit and the logsumexp, or only their difference.
    """

    eqns: list[int]
    labels: Atom
    results: list[Atom]


def _find_label(graph: Graph, logits: Atom) -> tuple[Match, Atom] | None:
    for index in graph.readers[logits]:
        if index < len(graph.eqns) and graph.eqns[index].params.get("name") == "take_along_axis":
            labels = graph.eqns[index].invars[-1]
            fits = variables([labels]) and labels.aval.shape == (*logits.aval.shape[:-1], 1)
            if fits and (match := find_call(graph, _TAKE, logits, labels)):
                return match, labels
    return None


def _only_reader(graph: Graph, v: Atom) -> Any:
    readers = graph.readers[v]
    return graph.eqns[readers[0]] if len(readers) == 1 and readers[0] < len(graph.eqns) else None


def find_loss(graph: Graph, index: int) -> Loss | None:
    """That of the dot at `index`, if nothing else reads its logits."""
    logits = product = graph.eqns[index].outvars[0]
    eqns = {index}
    while (eqn := _only_reader(graph, logits)) and name_of(eqn) in (CAST, "reshape"):
        new = eqn.outvars[0].aval
        if new.shape[-1:] != product.aval.shape[-1:] or eqn.params.get("dimensions"):
            return None
        if new.dtype not in (product.aval.dtype, jnp.float32):
            return None
        eqns.add(graph.position(logits := eqn.outvars[0]))
    if eqn and eqn.params.get("name") == "log_softmax":
        total = find_call(graph, jax.nn.log_softmax, logits)
        label, totals = total and _find_label(graph, total.result), []
    else:
        label = _find_label(graph, logits)
        total = label and find_call(graph, _LOGSUMEXP, logits)
        totals = [total.result] if total else []
    if not (label and total):
        return None
    eqns |= total.eqns | label[0].eqns
    results = [label[0].result, *totals]
    inner = (v for i in eqns for v in graph.eqns[i].outvars if v not in results)
    is_closed = all(eqns.issuperset(graph.readers[v]) for v in inner)
    return Loss(sorted(eqns), label[1], results) if is_closed else None


def _can_fuse(dot: StandIn) -> bool:
    """Whether it is tokens times a matrix, and its logits can be kept whole."""
    if dot.order or dot.factor is not None or dot.options.ragged:
        return False
    plan = dot.plan()
    (left, right), last = plan.axes, len(plan.axes[0].order) - 1
    is_plain = left.contracted == (last,) and len(right.order) == 2 and len(right.free) == 1
    return is_plain and not plan.is_empty and keeps_narrow(plan)


def losses_in(scope: Scope) -> dict[int, Loss]:
    return {i: loss for i in scope.quantized if (loss := find_loss(scope.graph, i))}


def describe(scope: Scope, index: int, *operands: Any) -> str | None:
    if not _can_fuse(dot := scope.stand_in(index, operands)):
        return None
    return "loss: cross-entropy" + ", with a gradient in fp8_block" * rounds_in_blocks(dot.plan())


def _run(scope: Scope, index: int, loss: Loss, indices: Any, *operands: Any) -> list[Any] | None:
    if not _can_fuse(dot := scope.stand_in(index, operands)):
        return None
    *tokens, words = dot.matmul.eqn.outvars[0].aval.shape
    labels = as_int32("labels", values.as_floats(indices)).reshape(tokens)
    labels = jnp.where(labels < 0, labels + words, labels)
    label, others = split_logits(dot.options, None, dot.operands, labels)
    if len(loss.results) == 1:
        total, label = [], -jax.nn.softplus(others - label)
    else:
        total = [jnp.logaddexp(others, label)]
    found = jnp.where((labels >= 0) & (labels < words), label, jnp.nan), *total
    pairs = zip(found, loss.results, strict=True)
    return [x.astype(v.aval.dtype).reshape(v.aval.shape) for x, v in pairs]


def fuse_losses(scope: Scope) -> Iterator[Rewrite]:
    for index, loss in losses_in(scope).items():
        inputs = [loss.labels, *scope.graph.eqns[index].invars]
        yield Rewrite(loss.eqns, inputs, loss.results, functools.partial(_run, scope, index, loss))
