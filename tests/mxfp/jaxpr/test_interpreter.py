"""Rewrites of groups of equations, and tags."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from mxfp._jaxpr.equations import bind
from mxfp._jaxpr.graph import Graph
from mxfp._jaxpr.interpreter import Amendment, Rewrite, interpret
from mxfp._jaxpr.tags import labels_in, tag

X = np.linspace(0.1, 1, 4, dtype="f")


def graph_of(fn):
    return Graph.of(jax.make_jaxpr(fn)(X))


def run(graph, *changes):
    """The result, and the primitives that were bound as they are."""
    bound = []

    def noting(eqn, operands):
        bound.append(eqn.primitive.name)
        return bind(eqn, operands)

    return interpret(graph, [X], changes, noting)[0], bound


def first_and_last(graph, fn):
    """In place of `sin(x) + y`, whose two equations are not neighbours."""
    first, last = graph.eqns[0], graph.eqns[-1]
    return Rewrite((0, len(graph.eqns) - 1), [first.invars[0], last.invars[1]], last.outvars, fn)


def test_a_group_gets_the_inputs_that_are_made_in_its_midst():
    graph = graph_of(lambda x: lax.sin(x) + lax.exp(lax.cos(x)))
    result, bound = run(graph, first_and_last(graph, lambda x, y: [x * y]))
    assert_allclose(result, X * np.exp(np.cos(X)), rtol=1e-6)
    assert bound == ["cos", "exp"]


def test_the_first_rewrite_that_applies_gets_an_equation():
    graph = graph_of(lambda x: lax.sin(x) + lax.cos(x))
    declining, alone = first_and_last(graph, lambda *_: None), Rewrite.of(graph, 0, lambda x: [x])
    too_late = first_and_last(graph, lambda x, y: [x * y])
    result, bound = run(graph, declining, alone, too_late)
    assert_allclose(result, X + np.cos(X), rtol=1e-6)
    assert bound == ["cos", "add"]


def through_an_effect(x):
    y = lax.sin(x)
    return y + jax.experimental.io_callback(np.cos, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize(
    "fn", [lambda x: (y := lax.sin(x)) + lax.cos(y), through_an_effect], ids=["cycle", "effect"]
)
def test_a_group_that_cannot_run_in_one_place_is_left_alone(fn):
    graph = graph_of(fn)
    result, _ = run(graph, first_and_last(graph, lambda x, y: [x * y]))
    assert_allclose(result, fn(X), rtol=1e-6)


def test_an_amendment_follows_whatever_made_its_value():
    graph = graph_of(lambda x: lax.cos(lax.sin(x)))
    amendment = Amendment(graph.eqns[0].outvars[0], graph.inputs, lambda y, x: y + x)
    result, _ = run(graph, amendment, Rewrite.of(graph, 0, lambda x: [2 * x]))
    assert_allclose(result, np.cos(3 * X), rtol=1e-6)


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())])
def test_a_tag_changes_nothing_and_stays_on_its_value(transform):
    tagged, plain = transform(lambda x: tag(lax.sin(x), "mine")), transform(lax.sin)
    assert_allclose(jax.jit(tagged)(X), plain(jnp.asarray(X)), rtol=1e-6)
    graph = graph_of(tagged)
    found = {graph.eqns[i].primitive.name: labels for i, labels in labels_in(graph).items()}
    assert found == {"sin": ["mine"]}
