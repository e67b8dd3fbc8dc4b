"""What `explain` returns, for a dot and for attention."""

import dataclasses

from mxfp._tables import Part, Printable, Table


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Printable):
    """Which back end runs a forward pass, from `mxfp.explain` or `mxfp.attention.explain`.

    Attributes:
      backend: the name of the back end that runs.
      method: what it does, in words.
      folds: whether it folds scales in a way that can lose low bits.
      declined: for each other back end, why it does not run.
      able: the back ends that would run if asked for by name.
      device: the kind of device.
      operands: how lhs and rhs, or the queries and the keys, reach the back end.
      sizes: of the problem that it sees, by name.

    >>> plan = mxfp.explain(jnp.ones((8, 64)), jnp.ones((64, 2)), device="TPU7x")
    >>> plan.backend, plan.folds, plan.sizes
    ('tiled', True, {'batch': 1, 'M': 8, 'N': 2, 'K': 64})
    """

    backend: str
    method: str
    folds: bool
    declined: dict[str, str]
    able: tuple[str, ...]
    device: str
    operands: tuple[str, str]
    sizes: dict[str, int]

    def _parts(self) -> list[Part]:
        sizes = (f"{name}={n}" for name, n in self.sizes.items() if (name, n) != ("batch", 1))
        rows = [(self.backend, "yes", self.method)]
        rows += [(name, "no", reason) for name, reason in self.declined.items()]
        return [
            f"{' x '.join(self.operands)} ({', '.join(sizes)}) on {self.device}",
            Table(("back end", "runs", "how, or why not"), rows),
        ]
