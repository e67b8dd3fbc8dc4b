"""`quantized_moe`. Inside a wrapper it is plain ragged dots, which the rules and the tools see."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mxfp._dot.assignment import Assignment
from mxfp._dot.dot import check_options
from mxfp._dot.experts import Arrays, Function, add_bias, experts_product, hidden_rows, translate
from mxfp._dot.gradient import Operands, in_dtype
from mxfp._dot.mlp import Activation
from mxfp._dot.plan import Options, Tensor
from mxfp._dot.ragged import ragged_product
from mxfp._dot.recipes import RecipeLike
from mxfp._jaxpr.tags import tag
from mxfp._models import marks
from mxfp._numerics.inputs import as_floats, as_int32, as_key, as_operand
from mxfp._numerics.qtensor import QTensor
from mxfp._ops.routing.devices import DeviceLike
from mxfp._ops.sharding import meshes

_NAMES = "gate", "up", "down"


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def _check(name: str, given: Any, fits: bool, rule: str, remedy: str) -> None:
    if not fits:
        raise ValueError(f"{name} has the shape {given.shape}, but must be {rule}. {remedy}.")


def _hidden_width(arrays: Arrays, matrices: Sequence[Tensor], transposed: bool) -> int:
    """It checks every shape on the way."""
    (x, ids, weights, *biases), gate = arrays, matrices[0]
    _check("x", x, x.ndim == 2, "[tokens, width]", "Reshape it")
    (tokens, width), order = x.shape, -1 if transposed else 1
    fits = ids.ndim == 2 and ids.shape[0] == tokens
    _check("ids", ids, fits, f"[{tokens} tokens, k]", "Give each token its experts")
    _check("weights", weights, weights.shape == ids.shape, str(ids.shape), "Give each id a weight")
    fits = gate.ndim == 3 and gate.size != 0
    _check("gate", gate, fits, "a stack of matrices, and not empty", "Stack the experts")
    experts, hidden = gate.shape[0], gate.shape[1:][::order][1]
    axes = ", ".join(("experts", *("inputs", "outputs")[::order]))
    remedy = f"For the other order, pass transposed={not transposed}"
    sizes = (width, hidden), (width, hidden), (hidden, width)
    for name, matrix, bias, each in zip(_NAMES, matrices, biases, sizes, strict=True):
        shape, vectors = (experts, *each[::order]), (experts, each[1])
        _check(name, matrix, matrix.shape == shape, f"{shape}, as [{axes}]", remedy)
        fits = bias is None or bias.shape == vectors
        _check(f"{name}_bias", bias, fits, str(vectors), "Give each expert a vector")
    return hidden


def _stepwise(
    activation: Function, dot: Callable[..., jax.Array], arrays: Arrays, matrices: Sequence[Any]
) -> jax.Array:
    """The layer, as steps that JAX differentiates. Every device sorts all the tokens."""
    sharding = meshes.sharding_of(arrays.x)
    is_explicit = bool(sharding.mesh.explicit_axes)
    arrays = jax.reshard(arrays, sharding.update(spec=jax.P())) if is_explicit else arrays
    assignment = Assignment.of(arrays.ids, len(matrices[0]))
    rows, weights = assignment.to_rows(arrays.x), assignment.by_row(arrays.weights)
    products = [dot(rows, matrix, assignment.sizes) for matrix in matrices[:2]]
    biases = map(assignment.by_expert, arrays.hidden_biases)
    hidden = hidden_rows(activation, arrays.is_biased, *products, weights, *biases)
    y = assignment.to_tokens(dot(hidden, matrices[2], assignment.sizes))
    y = add_bias(y, assignment, weights, arrays.down_bias)
    return jax.reshard(y, sharding) if is_explicit else y


def _own_dot(options: Options, key: Any, x: jax.Array, matrix: Any, sizes: jax.Array) -> jax.Array:
    options = options._replace(out_sharding=_replicated(x))
    return ragged_product(options, Operands(x, in_dtype(matrix, x.dtype), key, sizes))


def _replicated(x: jax.Array) -> jax.P | None:
    return jax.P() if meshes.mesh_of(x).explicit_axes else None


def _plain_dot(options: Options, x: jax.Array, matrix: jax.Array, sizes: jax.Array) -> jax.Array:
    matrix = matrix.astype(x.dtype)
    matrix = matrix.mT if options.dimension_numbers else matrix
    precision = lax.Precision.HIGHEST if options.highest else None
    product = lax.ragged_dot(x, matrix, sizes, precision, out_sharding=_replicated(x))
    return tag(product, marks.Default(options.recipe, options.backend, options.device))


def _for_a_wrapper(
    activation: Function, fused: Activation | None, options: Options, arrays: Arrays, matrices: Any
) -> jax.Array:
    """Its tags let a pass find the steps again."""
    tagged: Any = (y if y is None else tag(y, marks.Argument(i)) for i, y in enumerate(arrays))
    x, ids, *others = tagged
    # `vmap` of a ragged dot must map all its operands.
    mapped, *matrices = (tag(y, None, x, ids) for y in (ids, *matrices))
    dot = functools.partial(_plain_dot, options)
    y = _stepwise(activation, dot, Arrays(x, mapped, *others), matrices)
    return tag(y, marks.Experts(fused)) if fused else y


def quantized_moe(
    x: Any,
    ids: Any,
    weights: Any,
    gate: Any,
    up: Any,
    down: Any,
    recipe: RecipeLike = "mxfp8",
    *,
    activation: Function = swiglu,
    gate_bias: Any = None,
    up_bias: Any = None,
    down_bias: Any = None,
    transposed: bool = False,
    precision: lax.PrecisionLike = None,
    backend: str = "auto",
    device: DeviceLike | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """A layer of experts: for each token, the weighted sum of the MLPs that it has chosen.

    Expert e gives `activation(x @ gate[e], x @ up[e]) @ down[e]`. The matmuls are quantized as in
    `quantized_ragged_dot`, and there are gradients for all the floats.

    A token's weight multiplies the activation, before that is rounded. A token that skips all its
    choices gives zeros, even if it holds NaN, and an expert without tokens may hold NaN too. Inside
    a wrapper, a call with its own `key` or QTensors keeps its own recipe.

    A kernel can run an activation that is made of arithmetic, `exp`, `tanh`, `sigmoid`, comparisons
    and `where`. With any other, or one that closes over an array, the layer runs as separate steps,
    and on a mesh every device sorts all the tokens. Reshape a batch into tokens, since under `vmap`
    each example is sorted and multiplied by itself.

    Args:
      x: [tokens, width]. The result has its dtype, to which the experts are cast.
      ids: integers [tokens, k]. One that is no expert's number, such as -1, is skipped.
      weights: [tokens, k], for each of those.
      gate, up: [experts, width, hidden], floats or `QTensor`s.
      down: [experts, hidden, width], likewise.
      activation: an elementwise function of the two products. The default is SwiGLU.
      gate_bias, up_bias, down_bias: [experts, outputs], which are added to those products.
      transposed: the experts are stored as [experts, outputs, inputs], as in PyTorch.
      recipe, precision, backend, device, key: as for `quantized_dot`.

    >>> x, experts = jnp.ones((2, 32)), jnp.full((4, 32, 32), 1 / 32)
    >>> ids, weights = jnp.array([[0, 3], [1, -1]]), jnp.full((2, 2), 0.5)
    >>> mxfp.quantized_moe(x, ids, weights, experts, experts, experts, activation=jnp.add)[:, 0]
    Array([2., 1.], dtype=float32)
    """
    x, key = as_floats("x", x), as_key(key)
    matrices = list(map(as_operand, _NAMES, (gate, up, down)))
    biases = [
        None if bias is None else as_floats(f"{name}_bias", bias).astype(x.dtype)
        for name, bias in zip(_NAMES, (gate_bias, up_bias, down_bias), strict=True)
    ]
    weights = as_floats("weights", weights).astype(jnp.float32)
    arrays = Arrays(x, as_int32("ids", ids), weights, *biases)
    hidden = _hidden_width(arrays, matrices, transposed)
    options = check_options(None, precision, x.dtype, None, recipe, backend, device)
    options = options._replace(dimension_numbers=(1, 2, 0) if transposed else None, ragged=True)
    if arrays.ids.size == 0:
        return jnp.zeros_like(x)
    fused = translate(activation, arrays, hidden)
    if marks.in_wrapper.value and key is None and not any(isinstance(w, QTensor) for w in matrices):
        return _for_a_wrapper(activation, fused, options, arrays, matrices)
    if fused is None:
        return _stepwise(activation, functools.partial(_own_dot, options, key), arrays, matrices)
    return experts_product(
        fused, (options,) * 3, arrays, [in_dtype(w, x.dtype) for w in matrices], key
    )
