"""Elementwise functions in a form that a kernel can run, on a dot's operand or on its product."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from mxfp._jaxpr.calls import bodies_of
from mxfp._jaxpr.equations import Atom, Equation, Jaxpr, name_of, open_jaxpr, variables
from mxfp._pytrees import static

Functions = Mapping[str, Callable[..., jax.Array]]

DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
CAST = "convert_element_type"
# By the names of JAX's primitives. The first group is computed in its own dtype.
_NATIVE: Functions = {
    "add": lax.add,
    "add_any": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "square": lambda x: x * x,
}
_COMPARISONS: Functions = {name: getattr(lax, name) for name in ("eq", "ge", "gt", "le", "lt")}
_WIDENED: Functions = {
    **_COMPARISONS,
    CAST: lambda x: x,
    "neg": lambda x: x * -1,
    "div": lax.div,
    "max": lax.max,
    "min": lax.min,
    "exp": lax.exp,
    "tanh": lax.tanh,
    "logistic": lax.logistic,
    "one_minus_square": lambda x: 1 - x * x,
    "select_n": lambda which, no, yes: jnp.where(which != 0, yes, no),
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


@dataclasses.dataclass
class _Translation:
    """The steps so far, of a function of `count` inputs."""

    count: int
    steps: list[Operation]

    def step(self, name: str, operands: Sequence[Any], dtype: np.dtype) -> int:
        # A kernel holds a comparison as 0 or 1.
        self.steps.append(Operation(name, tuple(operands), dtype if dtype in DTYPES else DTYPES[2]))
        return self.count + len(self.steps) - 1

    def results(self, eqn: Equation, operands: list[Any]) -> list[Any] | None:
        name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
        if called := _called(eqn):
            return self.run(
                called.eqns, dict(zip(called.invars, operands, strict=True)), called.outvars
            )
        if name in ("broadcast_in_dim", "pvary", CAST) and isinstance(operands[0], Constant):
            return [Constant(float(np.asarray(operands[0].value, dtype)))]
        if name == "integer_pow" and eqn.params["y"] > 0:
            power = operands[0] if eqn.params["y"] == 1 else self.step("square", operands, dtype)
            for _ in range(2, eqn.params["y"]):
                power = self.step("mul", [power, *operands], dtype)
            return [power]
        is_known = name in {*_NATIVE, *_WIDENED} and (dtype in DTYPES or name in _COMPARISONS)
        return [self.step(name, operands, dtype)] if is_known else None

    def run(
        self, eqns: Sequence[Equation], known: dict[Any, Any], outputs: Any
    ) -> list[Any] | None:
        def read(atoms: Sequence[Atom]) -> list[Any]:
            return [known[v] if isinstance(v, core.Var) else Constant(float(v.val)) for v in atoms]

        for eqn in eqns:
            is_closed = all(
                v in known if isinstance(v, core.Var) else not v.aval.shape for v in eqn.invars
            )
            if not is_closed or (results := self.results(eqn, read(eqn.invars))) is None:
                return None
            known.update(zip(eqn.outvars, results, strict=True))
        return read(outputs)


def is_elementwise(eqn: Equation, shape: tuple[int, ...]) -> bool:
    """Whether a `Producer` of that shape can hold it."""
    is_float = all(v.aval.dtype in DTYPES for v in (*eqn.invars, *eqn.outvars))
    if not is_float or [v.aval.shape for v in eqn.outvars] != [shape]:
        return False
    return Producer.of_equations([eqn], variables(eqn.invars), eqn.outvars) is not None


@dataclasses.dataclass(frozen=True)
class Producer:
    """A function of arrays of one shape. `outputs` are numbered as operands are."""

    steps: tuple[Operation, ...]
    outputs: tuple[int, ...] = (-1,)

    @classmethod
    def of_equations(
        cls, eqns: Sequence[Equation], inputs: Sequence[Atom], outputs: Sequence[Atom]
    ) -> "Producer | None":
        """None if they hold anything that a kernel cannot run."""
        translation = _Translation(len(inputs), [])
        results = translation.run(eqns, {v: i for i, v in enumerate(inputs)}, outputs)
        if results is None or any(isinstance(x, Constant) for x in results):
            return None
        return cls(tuple(translation.steps), tuple(results))

    @classmethod
    def of(cls, fn: Callable[..., Any], *types: Any) -> "Producer | None":
        jaxpr = jax.make_jaxpr(fn)(*types).jaxpr
        return cls.of_equations(jaxpr.eqns, jaxpr.invars, jaxpr.outvars)

    @property
    def is_cast(self) -> bool:
        return [step.name for step in self.steps] == [CAST]

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(s.name.replace(CAST, "cast") for s in self.steps))

    def results(self, *inputs: jax.Array, overrides: Functions | None = None) -> list[jax.Array]:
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
        return [values[i] for i in self.outputs]

    def __call__(self, *inputs: jax.Array, overrides: Functions | None = None) -> jax.Array:
        (result,) = self.results(*inputs, overrides=overrides)
        return result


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Taken:
    """The `rows` of a matrix, which may repeat. One past its last row stands for zeros."""

    source: jax.Array
    rows: jax.Array

    @property
    def value(self) -> jax.Array:
        return jnp.take(self.source, self.rows, axis=0, mode="fill", fill_value=0)


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, (Produced, Taken)) else x
