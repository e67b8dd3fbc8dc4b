"""`explain`: which back end a call of attention takes, and why."""

import dataclasses
from typing import Any

import jax

from mxfp._pytrees import trace_abstractly
from mxfp.attention import _solve
from mxfp.attention._attention import cached_attention, dot_product_attention
from mxfp.attention._cache import KVCache


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The route of a call of attention. The attributes are as in `mxfp.Plan`.

    Attributes:
      operands: the formats or dtypes of the queries and the keys.
    """

    backend: str
    method: str
    folds: bool
    declined: dict[str, str]
    able: tuple[str, ...]
    device: str
    operands: tuple[str, str]

    def __repr__(self) -> str:
        lines = [f"{self.operands[0]} queries and {self.operands[1]} keys on {self.device}"]
        lines += [f"runs on {self.backend}: {self.method}"]
        return "\n".join(lines + [f"not {name}: {why}" for name, why in self.declined.items()])


def explain(q: Any, k: Any, *args: Any, **options: Any) -> Plan:
    """Says what `dot_product_attention` would do with these arguments, and computes nothing.

    If `k` is a cache, they are `cached_attention`'s. Arrays may be `jax.ShapeDtypeStruct`s.

    >>> from mxfp.attention import explain
    >>> x = jax.ShapeDtypeStruct((1, 4096, 8, 128), jnp.bfloat16)
    >>> explain(x, x, x, is_causal=True, device="TPU v6e").backend
    'tiled'
    """
    seen: list[Any] = []
    token = _solve.observer.set(seen)
    try:
        attend = cached_attention if isinstance(k, KVCache) else dot_product_attention
        trace_abstractly(attend, q, k, *args, **options)
    finally:
        _solve.observer.reset(token)
    ((call, operands),) = seen
    problem, router = jax.eval_shape(call.problem, operands), _solve.ATTENTION
    chosen, declined = router.choose(problem, call.placement, call.backend)
    method, able = (
        chosen.describe(problem, call.placement.target),
        router.able(problem, call.placement),
    )
    facts = able, call.placement.target.kind, (problem.q.kind, problem.k.kind)
    return Plan(chosen.name, method.description, method.folds, declined, *facts)
