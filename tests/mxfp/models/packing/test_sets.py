"""Weights that read one input get one NVFP4 tensor scale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp._pytrees import Types
from tests.support import oracle

rng = np.random.default_rng(0)
X = rng.normal(size=(4, 32)).astype("f")
PARAMS = {name: rng.normal(size=(32, 32)).astype("f") * 3**i for i, name in enumerate("abc")}


@jax.jit
def linear(w, x):
    """As a framework's layer does, it casts and flattens the input for itself."""
    return x.astype(jnp.bfloat16).astype(w.dtype).reshape(2, 2, 32) @ w


MODELS = {
    "ab c": lambda p, x: (x @ p["a"] + (p["b"].T @ x.T).T) @ p["c"],
    "ac b": lambda p, x: [linear(p["a"], x), linear(p["b"], x + 1), linear(p["c"], x)],
    "a bc": lambda p, x: (x @ p["b"], lax.scan(lambda y, _: (y @ p["a"], x @ p["c"]), x, length=2)),
    "abc": lambda p, x: (x @ p["a"], x @ p["c"], (y := -x) @ p["b"], y @ p["c"]),
    "bc a": lambda p, x: [
        jnp.dot(*lax.optimization_barrier((y, p[name])))
        for name, y in zip("abc", (-x, x, x), strict=True)
    ],
    "a b c": lambda p, x: (x[:2] @ p["a"], x[2:] @ p["b"], x @ p["c"]),
}


def rounded_together(weights):
    return np.split(oracle.fake_quantize(np.concatenate(weights, 1), "nvfp4", 0), len(weights), 1)


@pytest.mark.parametrize("sets", MODELS)
def test_a_set_is_rounded_as_its_concatenation(sets):
    packed = mxfp.quantize_params(MODELS[sets], PARAMS, X, format="nvfp4")
    for names in sets.split():
        assert len({packed[name].tensor_scale.item() for name in names}) == 1
        for name, expected in zip(names, rounded_together([PARAMS[n] for n in names]), strict=True):
            assert_allclose(packed[name].dequantize(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda p, x: lax.scan(lambda x, w: (x @ w["gate"] * (x @ w["up"].T), None), x, p),
        lambda p, x: (jnp.einsum("td,edf->etf", x, p["gate"]), jnp.einsum("td,efd", x, p["up"])),
        lambda p, x: [lax.ragged_dot(x, w, np.int32([1, 3])) for w in (p["gate"], p["up"].mT)],
    ],
    ids=["layers", "dense experts", "ragged experts"],
)
def test_stacks_share_entry_by_entry(multiply):
    a, b, c = PARAMS.values()
    params = {"gate": np.stack([a, c * 1e6]), "up": np.stack([b.T, a.T * 1e6])}
    packed = jax.jit(lambda p: mxfp.quantize_params(multiply, p, X, format="nvfp4"))(params)
    for i in range(2):
        gate, up = rounded_together([params["gate"][i], params["up"][i].T])
        assert_allclose(packed["gate"].dequantize()[i], gate, rtol=1e-6)
        assert_allclose(packed["up"].dequantize()[i].T, up, rtol=1e-6)
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    abstract = mxfp.quantize_params(multiply, abstract, X, format="nvfp4")
    assert Types.of(abstract) == Types.of(packed)


@pytest.mark.parametrize(
    ("format", "size"),
    [(mxfp.Recipe("nvfp4"), 1), ("nvfp4", 1e-6), ({"b": "mxfp4", ".*": "nvfp4"}, 1)],
    ids=["a recipe", "far smaller", "another format"],
)
def test_when_a_weight_keeps_its_own_scale(format, size):
    params = PARAMS | {"a": PARAMS["a"] * size}
    packed = mxfp.quantize_params(MODELS["ab c"], params, X, format=format)
    assert_array_equal(
        packed["a"].dequantize(), mxfp.quantize(params["a"], "nvfp4", 0).dequantize()
    )
