"""AdamW, between the unpacking and the packing of its state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from mxfp._numerics import noise
from mxfp._numerics.formats import is_wide_float
from mxfp.optim import _masters, _moments

if TYPE_CHECKING:
    import optax

_FEWEST_TO_PACK = 4096


class AdamWState(NamedTuple):
    """The state of `adamw`. Each tree has None for the parameters that it does not concern.

    Attributes:
        count: The number of steps so far.
        moments: Both moments of each large parameter, as one uint16 for each element.
        ratio_unit: The unit in which `moments` holds the first moment's ratio to the second's root.
        mu: The first moment of each small parameter.
        nu: The second moment of each small parameter.
        remainders: What each 16-bit parameter lacks of its master weight.
        schedules: The state of the weight decay and of the learning rate.

    Examples:
        >>> state = mxfp.optim.adamw(1e-3).init(jnp.ones((64, 64), jnp.bfloat16))
        >>> state.moments.dtype.name, state.remainders.dtype.name, state.nu
        ('uint16', 'int8', None)
    """

    count: jax.Array  # type: ignore[assignment]
    moments: optax.Params
    ratio_unit: jax.Array
    mu: optax.Params
    nu: optax.Params
    remainders: optax.Params
    schedules: optax.OptState


class _Adam(NamedTuple):
    """`optax.scale_by_adam` with one root and one division, which are slow on a GPU."""

    b1: Any
    b2: Any
    eps: Any
    eps_root: Any
    nesterov: bool

    def step(
        self, gradient: jax.Array, mu: jax.Array, nu: jax.Array, count: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """The direction, both new moments, and the second's root."""
        b1, b2 = self.b1, self.b2
        gradient, steps = jnp.asarray(gradient, nu.dtype), count.astype(nu.dtype)
        mu = b1 * mu + (1 - b1) * gradient
        nu = b2 * nu + (1 - b2) * (gradient * gradient)

        nu_share = 1 - b2**steps
        root_share = jnp.sqrt(nu_share)
        gain = root_share / (1 - b1**steps)
        if self.nesterov:
            ahead = b1 * root_share / (1 - b1 ** (steps + 1))
            momentum = ahead * mu + (1 - b1) * gain * gradient
        else:
            momentum = gain * mu
        root = padded_root = jnp.sqrt(nu)
        if isinstance(self.eps_root, jax.Array) or self.eps_root:
            padded_root = jnp.sqrt(nu + self.eps_root * nu_share)
        return momentum / (padded_root + self.eps * root_share), mu, nu, root


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any | Callable[[optax.Params], Any] | None = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`, with both moments in 16 bits, and master weights for bf16 parameters.

    A bf16 parameter and its state take 5 bytes, and a float32 one 6. For bf16, the state holds 8
    more bits of each weight, and the update is the one that takes `optax.apply_updates` to the bf16
    nearest that master. So put this last in a chain. Parameters of under 4096 elements keep float32
    moments and masters. As in optax, a gradient that is not finite makes its element NaN, and
    `optax.apply_if_finite` skips such a step.

    A packed second moment follows gradients whose typical size is from 1e-13 to 1e6. Smaller ones
    get shorter steps, and larger ones can get longer steps. `optax.inject_hyperparams` rounds its
    values to the parameters' dtype, unless it has `hyperparam_dtype=jnp.float32`. A decay that it
    rounds up to 1 is taken as 0.999.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        eps: What is added to the second moment's root.
        eps_root: What is added to the second moment, under the root.
        mu_dtype: The dtype of the first moments that are kept as floats.
        weight_decay: A number or a schedule, which the learning rate multiplies.
        mask: A tree of booleans that says which parameters decay, or a function that gives one.
        nesterov: Whether to use Nesterov's momentum.

    Returns:
        An optax transformation, whose `update` needs the parameters.

    Examples:
        >>> import optax
        >>> params = {"w": jnp.ones((64, 64), jnp.bfloat16)}
        >>> optimizer = mxfp.optim.adamw(0.25)
        >>> updates, state = optimizer.update(params, optimizer.init(params), params)
        >>> print(optax.apply_updates(params, updates)["w"][0, 0])
        0.75
    """
    import optax  # It is slow to import.

    adam = _Adam(_decay(b1), _decay(b2), _widened(eps), _widened(eps_root), nesterov)
    descent = optax.chain(
        optax.add_decayed_weights(_widened(weight_decay), mask),
        optax.scale_by_learning_rate(_widened(learning_rate)),
    )

    def init(params: optax.Params) -> AdamWState:
        return AdamWState(
            count=jnp.zeros((), jnp.int32),
            moments=jax.tree.map(_packed_zeros, params),
            ratio_unit=jnp.ones((), jnp.float32),
            mu=jax.tree.map(functools.partial(_float_zeros, dtype=mu_dtype), params),
            nu=jax.tree.map(_float_zeros, params),
            remainders=jax.tree.map(_zero_remainder, params),
            schedules=descent.init(params),
        )

    def update(
        updates: optax.Updates, state: AdamWState, params: optax.Params | None = None, **_: Any
    ) -> tuple[optax.Updates, AdamWState]:
        if params is None:
            raise ValueError("adamw needs the parameters. Call update(gradients, state, params).")
        count = optax.safe_increment(state.count)
        unit = _moments.ratio_unit(*map(jnp.float32, (adam.b1, adam.b2, count)))
        seed = noise.derive_seed(None, count.astype(jnp.uint32))

        def advance(
            gradient: jax.Array, moments: jax.Array | None, mu: jax.Array, nu: jax.Array
        ) -> tuple[jax.Array | None, ...]:
            if moments is None:
                step, new_mu, nu, _ = adam.step(gradient, mu.astype(nu.dtype), nu, count)
                return step, None, new_mu.astype(mu.dtype), nu
            mu, root = _moments.unpack(moments, state.ratio_unit)
            step, mu, _, root = adam.step(gradient, mu, root * root, count)
            bits = noise.random_bits(seed, step.shape)
            return step, _moments.pack(mu, root, unit, bits), None, None

        def land(
            gradient: jax.Array, param: jax.Array, remainder: jax.Array | None, step: jax.Array
        ) -> tuple[jax.Array, jax.Array | None]:
            if remainder is not None:
                bits = noise.random_bits(seed, step.shape)
                step, remainder = _masters.move(param, remainder, step, bits)
            # As in optax, whose wrappers branch between this and zeros like the gradient.
            return step.astype(jnp.result_type(gradient, param)), remainder

        steps, moments, mu, nu = _map_to_trees(
            advance, 4, updates, state.moments, state.mu, state.nu
        )
        masters = jax.tree.map(_masters.join, params, state.remainders)
        steps, schedules = descent.update(steps, state.schedules, masters)
        steps, remainders = _map_to_trees(land, 2, updates, params, state.remainders, steps)
        return steps, AdamWState(count, moments, unit, mu, nu, remainders, schedules)

    return optax.GradientTransformationExtraArgs(init, update)


def _widened(value: Any) -> Any:
    """`optax.inject_hyperparams` gives arrays of the parameters' dtype."""
    is_narrow = isinstance(value, jax.Array) and value.dtype.itemsize < 4
    return value.astype(jnp.float32) if is_narrow else value


def _decay(value: Any) -> Any:
    """16 bits round 0.999 up to 1, which would make every step NaN."""
    wide = _widened(value)
    return value if wide is value else jnp.where(wide == 1, 0.999, wide)


def _master_dtype(param: jax.Array) -> jnp.dtype:
    dtype = jnp.result_type(param)
    if is_wide_float(dtype):
        return jnp.dtype(jnp.float32) if dtype.itemsize == 2 else dtype
    raise TypeError(
        f"A parameter is {dtype}{list(jnp.shape(param))}, but adamw trains real floats of 16 bits "
        "or more. Leave it out, or give it another transformation with optax.partition."
    )


def _is_packed(param: jax.Array) -> bool:
    return _master_dtype(param) == jnp.float32 and jnp.size(param) >= _FEWEST_TO_PACK


def _packed_zeros(param: jax.Array) -> jax.Array | None:
    return jnp.full_like(param, _moments.ZERO, jnp.uint16) if _is_packed(param) else None


def _float_zeros(param: jax.Array, dtype: DTypeLike | None = None) -> jax.Array | None:
    if _is_packed(param):
        return None
    return jnp.zeros_like(param, _master_dtype(param) if dtype is None else dtype)


def _zero_remainder(param: jax.Array) -> jax.Array | None:
    if jnp.result_type(param) == _master_dtype(param):
        return None
    is_short = _is_packed(param) and param.dtype == jnp.bfloat16
    return jnp.zeros_like(param, jnp.int8 if is_short else jnp.float32)


def _map_to_trees(fn: Callable[..., tuple[Any, ...]], count: int, *trees: Any) -> list[Any]:
    """A tree for each of `fn`'s `count` results. They have None where the first tree does."""
    structure: Any  # jaxlib's stubs do not resolve its type.
    leaves, structure = jax.tree.flatten(trees[0], is_leaf=lambda leaf: leaf is None)
    rows = zip(leaves, *map(structure.flatten_up_to, trees[1:]), strict=True)
    results = [(None,) * count if row[0] is None else fn(*row) for row in rows]
    return [structure.unflatten(result[i] for result in results) for i in range(count)]
