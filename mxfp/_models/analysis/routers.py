"""Finds routers: narrow matmuls whose result chooses, so that a small error changes the choice.

A softmax, a bias, a mask or a reshape may come before the choice, but no other matmul. A head's
result chooses too, so the use of the choice tells them apart:

- One that is looked up in the input embedding is a head's.
- One that otherwise affects a matmul's operands is a router's, if that has at most 2048 outputs.
- One that is only returned is a router's with at most 512 outputs, or 255 for `argmax`, `argmin`
  and sampling, unless the model looks up a table with as many rows.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.extend import core

from mxfp._jaxpr.calls import Body, bodies_of
from mxfp._jaxpr.equations import Equation
from mxfp._models.analysis.origins import is_matrix, is_view
from mxfp._models.analysis.provenance import DOTS, Matmul, Program
from mxfp._models.analysis.sizes import sizes_of

_PICK_ONE = {"argmax", "argmin"}  # Sampling ends in one of these too.
_CHOOSERS = {"top_k", "approx_top_k", "sort", *_PICK_ONE}
_MIXERS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", *DOTS}
# The most results of a router; of one whose choice reaches no matmul; and if that is of one item.
_WIDEST, _WIDEST_ALONE, _WIDEST_PICKING_ONE = 2048, 512, 255

Value: TypeAlias = tuple[int, Any]  # Calls can share a jaxpr, so a variable alone would not do.


def _values(program: Program, atoms: Sequence[Any]) -> list[Value]:
    return [(id(program), v if isinstance(v, core.Var) else None) for v in atoms]


class _Flow:
    """What each value is made from, across calls. Every matmul and lookup starts afresh.

    Attributes:
      products: the results of the weights' matmuls.
      operands: those of all matmuls.
      tokens: the indices into embeddings, which are the tables that are read before any product.
      table_lengths: of all the parameters whose rows are looked up.
    """

    def __init__(self, program: Program):
        self.inputs = collections.defaultdict[Value, list[Value]](list)
        self.makers, self.products = dict[Value, str](), dict[Value, Matmul]()
        self.operands, self.tokens, self.table_lengths = list[Value](), list[Value](), set[int]()
        self._add(program)

    def _add(self, program: Program) -> None:
        for index, eqn in enumerate(program.graph.eqns):
            found = program.found.get(index)
            given, results = _values(program, eqn.invars), _values(program, eqn.outvars)
            if isinstance(found, list):
                for body, inner in zip(bodies_of(eqn), found, strict=True):
                    self._add_call(body, inner, given, results)
            elif _is_lookup(program, eqn):
                self._add_lookup(eqn.invars[0].aval.shape[0], given[1])
            elif found and _is_one_hot_lookup(found):
                side = found.weight_side
                self._add_lookup(sizes_of(found, side)[3], given[1 - side])
            elif found:
                self.operands += given
                self.products |= dict.fromkeys(results if found.weight.sources else (), found)
            else:
                self.inputs |= dict.fromkeys(results, given)
                self.makers |= dict.fromkeys(results, eqn.primitive.name)

    def _add_lookup(self, length: int, indices: Value) -> None:
        self.table_lengths.add(length)
        self.tokens += [] if self.products else [indices]

    def _add_call(
        self, body: Body, inner: Program, given: list[Value], results: list[Value]
    ) -> None:
        takes, gives = _values(inner, inner.graph.inputs), _values(inner, inner.graph.outputs)
        links = [*zip(takes, body.given(given, (0, None)), strict=True)]
        links += zip((takes[i] for i in body.carried), gives, strict=False)
        links += zip(results, gives, strict=True) if body.gives_results else ()
        for value, source in links:
            self.inputs[value].append(source)
        self._add(inner)

    def upstream(
        self, values: Iterable[Value], passes: Callable[[Value], bool] = lambda _: True
    ) -> set[Value]:
        pending = list(reached := set(values))
        while pending:
            new = set(filter(passes, self.inputs.get(pending.pop(), ()))) - reached
            reached |= new
            pending += new
        return reached

    def scorers(self, values: Iterable[Value], choosers: set[str] = _CHOOSERS) -> set[Matmul]:
        """The matmuls whose results are the scores of the choices among `values`."""

        def is_score(value: Value) -> bool:
            is_float = value[1] is not None and jnp.issubdtype(value[1].aval.dtype, jnp.floating)
            return is_float and self.makers.get(value) not in _MIXERS

        scores = self.upstream((v for v in values if self.makers.get(v) in choosers), is_score)
        return {self.products[v] for v in scores if v in self.products}


def _is_lookup(program: Program, eqn: Equation) -> bool:
    """Whether it gathers rows of a parameter."""
    if eqn.primitive.name != "gather" or is_view(eqn):
        return False
    return bool(program.origins(eqn.invars)[0].sources) and is_matrix(eqn.invars[0].aval.shape)


def _is_one_hot_lookup(matmul: Matmul) -> bool:
    is_lookup = matmul.name == "dot_general" and matmul.is_lookup and matmul.weight.kind == "view"
    return is_lookup and matmul.eqn.invars[matmul.weight_side].aval.ndim == 2


def find_routers(program: Program, table_lengths: set[int]) -> set[str]:
    """The paths of their weights.

    `table_lengths` are those that earlier parts of the same call have shown. It gets this part's.
    """
    flow = _Flow(program)
    table_lengths |= flow.table_lengths
    if _CHOOSERS.isdisjoint(flow.makers.values()):
        return set()
    steering, embedded = (flow.scorers(flow.upstream(x)) for x in (flow.operands, flow.tokens))
    picking_one = flow.scorers(flow.makers, _PICK_ONE)

    def is_router(matmul: Matmul) -> bool:
        width = sizes_of(matmul, matmul.weight_side)[2] if matmul.name == "dot_general" else None
        if not isinstance(width, int):
            return False
        if matmul in steering:
            return width <= _WIDEST
        widest = _WIDEST_PICKING_ONE if matmul in picking_one else _WIDEST_ALONE
        return width <= widest and width not in table_lengths

    routers = filter(is_router, flow.scorers(flow.makers) - embedded)
    return {path for matmul in routers for path in matmul.weight.paths}
