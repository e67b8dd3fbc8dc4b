"""Elementwise functions that make a dot's operand, in a form that a quantizing kernel can run."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from mxfp._jaxpr.calls import bodies_of
from mxfp._jaxpr.equations import Atom, Equation, Jaxpr, name_of, open_jaxpr
from mxfp._pytrees import static

Functions = Mapping[str, Callable[..., jax.Array]]

DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
CAST = "convert_element_type"
# By the names of JAX's primitives. The first group is computed in its own dtype.
_NATIVE: Functions = {
    "add": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "square": lambda x: x * x,
}
_WIDENED: Functions = {
    CAST: lambda x: x,
    "neg": lambda x: x * -1,
    "div": lax.div,
    "max": lax.max,
    "min": lax.min,
    "exp": lax.exp,
    "tanh": lax.tanh,
    "logistic": lax.logistic,
}
_CALLS = {"jit", "custom_jvp_call"}


class Constant(NamedTuple):
    value: float


class Operation(NamedTuple):
    """One step. An operand's number counts the inputs first, and then the steps."""

    name: str
    operands: tuple[int | Constant, ...]
    dtype: np.dtype


def _called(eqn: Equation) -> Jaxpr | None:
    return open_jaxpr(bodies_of(eqn)[0].jaxpr) if name_of(eqn) in _CALLS else None


def _is_traced_or_scalar(atom: Any) -> bool:
    return isinstance(atom, core.Var) or not atom.aval.shape


def is_elementwise(eqn: Equation, shape: tuple[int, ...]) -> bool:
    """Whether a `Producer` of that shape can hold it."""
    if [v.aval.shape for v in eqn.outvars] != [shape] or eqn.outvars[0].aval.dtype not in DTYPES:
        return False
    if not all(v.aval.dtype in DTYPES and _is_traced_or_scalar(v) for v in eqn.invars):
        return False
    if called := _called(eqn):
        is_closed = called.eqns and called.outvars == called.eqns[-1].outvars
        is_closed = is_closed and not called.constvars
        return bool(is_closed) and all(is_elementwise(inner, shape) for inner in called.eqns)
    name = eqn.primitive.name
    return name in {*_NATIVE, *_WIDENED} or (name == "integer_pow" and eqn.params["y"] in (2, 3))


@dataclasses.dataclass(frozen=True)
class Producer:
    """A function of arrays of one shape. Its last step gives the result."""

    steps: tuple[Operation, ...]

    @classmethod
    def of_equations(
        cls, eqns: Sequence[Equation], inputs: Sequence[Atom], outputs: Sequence[Atom]
    ) -> "Producer":
        steps: list[Operation] = []

        def step(name: str, operands: Sequence[Any], dtype: np.dtype) -> int:
            steps.append(Operation(name, tuple(operands), dtype))
            return len(inputs) + len(steps) - 1

        def emit(eqns: Sequence[Equation], known: dict[Any, Any]) -> int:
            for eqn in eqns:
                operands = [
                    known[v] if isinstance(v, core.Var) else Constant(float(v.val))
                    for v in eqn.invars
                ]
                dtype = eqn.outvars[0].aval.dtype
                if called := _called(eqn):
                    last = emit(called.eqns, dict(zip(called.invars, operands, strict=True)))
                elif eqn.primitive.name == "integer_pow":
                    last = step("square", operands, dtype)
                    last = step("mul", [last, *operands], dtype) if eqn.params["y"] == 3 else last
                else:
                    last = step(eqn.primitive.name, operands, dtype)
                known[eqn.outvars[0]] = last
            return last

        emit(eqns, {v: i for i, v in enumerate(inputs)})
        return cls(tuple(steps))

    @classmethod
    def of(cls, fn: Callable[..., jax.Array], *arrays: jax.Array) -> "Producer":
        """`fn`, on scalars of these arrays' dtypes."""
        jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct((), x.dtype) for x in arrays)).jaxpr
        return cls.of_equations(jaxpr.eqns, jaxpr.invars, jaxpr.outvars)

    @property
    def is_cast(self) -> bool:
        return [step.name for step in self.steps] == [CAST]

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(s.name.replace(CAST, "cast") for s in self.steps))

    def __call__(self, *inputs: jax.Array, overrides: Functions | None = None) -> jax.Array:
        functions, values = {**_NATIVE, **_WIDENED, **(overrides or {})}, list(inputs)
        for name, operands, dtype in self.steps:
            working = dtype if name in _NATIVE else np.dtype(np.float32)
            arguments = (
                np.asarray(x.value, working)
                if isinstance(x, Constant)
                else values[x].astype(working)
                for x in operands
            )
            values.append(functions[name](*arguments).astype(dtype))
        return values[-1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Produced:
    """An array, and how it was made. Whoever uses `inputs` instead lets XLA drop `value`.

    Attributes:
      inputs: the first has the shape of `value`, and the others broadcast to that.
    """

    value: jax.Array
    inputs: tuple[jax.Array, ...]
    producer: Producer = static()

    @classmethod
    def by(cls, producer: Producer, *inputs: jax.Array) -> "Produced":
        return cls(producer(*jnp.broadcast_arrays(*inputs)), inputs, producer)

    @property
    def mT(self) -> "Produced":
        return jax.tree.map(jnp.matrix_transpose, self)


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Produced) else x
