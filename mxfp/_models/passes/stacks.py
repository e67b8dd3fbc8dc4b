"""Keeps caches that a scan appends to in their stack.

`scan` would copy each layer's cache out of one stack, and then into another. Instead the stack is
carried, and the kernels index it. A program still gets its slices, which XLA drops if unused.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from mxfp import _compat
from mxfp._jaxpr import equations
from mxfp._jaxpr.equations import Equation, open_jaxpr
from mxfp._ops.sharding.layers import Layered, LayerRun, on_layers

_CUSTOM = ("custom_vjp_call", "custom_jvp_call")


def _run_of(eqn: Equation) -> LayerRun | None:
    run = getattr(call := eqn.params.get("call"), "run", None)
    return run if isinstance(run, LayerRun) and not call.mapped else None


def _is_plain_call(eqn: Equation) -> bool:
    if eqn.primitive.name != "jit":
        return False
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def _takes_layers(eqn: Equation) -> bool:
    is_open = _is_plain_call(eqn) or eqn.primitive.name in _CUSTOM
    called = core.jaxprs_in_params(eqn.params) if is_open else ()
    return bool(_run_of(eqn)) or any(_takes_layers(each) for x in called for each in x.eqns)


def _is_count(v: Any) -> bool:
    return v.aval.ndim <= 2


def updated_inputs(jaxpr: Any) -> dict[int, int]:
    """For each result that is a new version of an input, by their places, that input.

    If anything else needs an old version, XLA may have to copy the whole stack. That is allowed
    only for a cache's counts.
    """
    readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    uses = collections.Counter(v for each in readers for v in each if isinstance(v, core.Var))
    inputs, versions = {v: i for i, v in enumerate(jaxpr.invars)}, dict[Any, int]()
    for eqn in jaxpr.eqns:
        if _is_plain_call(eqn):
            places = updated_inputs(open_jaxpr(eqn.params["jaxpr"]))
        else:
            run = _run_of(eqn)
            places = {i: i for i in range(len(eqn.outvars))} if run and run.updates else {}
        for new, old in ((eqn.outvars[i], eqn.invars[j]) for i, j in places.items()):
            is_free = isinstance(old, core.Var) and (uses[old] == 1 or _is_count(old))
            if is_free and (source := versions.get(old, inputs.get(old))) is not None:
                versions[new] = source
    results = [(i, v) for i, v in enumerate(jaxpr.outvars) if isinstance(v, core.Var)]
    last = {versions[v]: i for i, v in results if v in versions}
    return {result: source for source, result in last.items()}


class Slices:
    """The values in one step of a scan that are known to lie in a stack."""

    def __init__(self, is_primal: bool = False):
        self._known = dict[int, tuple[jax.Array, Layered]]()
        self._is_primal = is_primal  # Nothing here will be differentiated.

    def read(self, layer: Layered) -> jax.Array:
        x = layer.read()
        self._known[id(x)] = x, layer
        return x

    def find(self, x: Any) -> Any:
        """`x` as a `Layered`, if it is one."""
        return self._known.get(id(x), (x, x))[1]

    def bind(self, eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
        """Binds an equation, on stacks where it can take them."""
        is_custom = eqn.primitive.name in _CUSTOM
        if is_custom and self._is_primal:
            return self._inlined(eqn, operands)
        if not any(id(x) in self._known for x in operands) or not _takes_layers(eqn):
            return equations.bind(eqn, operands)
        if run := _run_of(eqn):
            return self._on_stacks(eqn, run, list(map(self.find, operands)))
        return (self._keeping_derivative if is_custom else self._inlined)(eqn, operands)

    def _on_stacks(self, eqn: Equation, run: LayerRun, given: list[Any]) -> Sequence[Any]:
        layer = next(x for x in given if isinstance(x, Layered))
        is_stacked = [isinstance(x, Layered) for x in given]
        call = on_layers(eqn.params["call"], is_stacked, len(layer.stack))
        inputs = [*(x.stack if isinstance(x, Layered) else x for x in given), layer.number]
        results = eqn.primitive.bind(*_compat.vary_like(inputs, inputs), call=call)
        return [
            self.read(Layered(x, layer.number)) if run.updates and is_stacked[i] else x
            for i, x in enumerate(results)
        ]

    def _inlined(self, eqn: Equation, operands: Sequence[Any]) -> list[Any]:
        closed = eqn.params["jaxpr" if eqn.primitive.name == "jit" else "call_jaxpr"]
        jaxpr = open_jaxpr(closed)
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True)
        )
        for inner in jaxpr.eqns:
            with equations.context_of(inner):
                results = self.bind(inner, equations.read(values, inner.invars))
            values.update(zip(inner.outvars, results, strict=True))
        return equations.read(values, jaxpr.outvars)

    def _keeping_derivative(self, eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
        """The equation's own rule works on the slices, so no step saves a whole stack."""
        layers = {i: x for i, x in enumerate(map(self.find, operands)) if isinstance(x, Layered)}

        @jax.custom_jvp
        def call(operands: list[Any], parts: dict[int, Any]) -> list[Any]:
            inner = Slices(is_primal=True)
            given = [
                inner.read(Layered(*parts[i])) if i in parts else x for i, x in enumerate(operands)
            ]
            return inner._inlined(eqn, given)

        @call.defjvp
        def _(primals: Any, tangents: Any) -> Any:
            return jax.jvp(lambda xs: equations.bind(eqn, xs), primals[:1], tangents[:1])

        return call(list(operands), {i: (x.stack, x.number) for i, x in layers.items()})
