"""The problem of appending quantized tokens to a cache's rows, and its back ends."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mxfp._arrays import iota, nominal
from mxfp._mosaic import lazy
from mxfp._mosaic.indices import declines_count
from mxfp._ops.operation import Operation
from mxfp._ops.routing.devices import Placement, Target
from mxfp._ops.routing.protocol import in_xla, of_a_kernel
from mxfp._ops.sharding.primitive import Primitive
from mxfp._pytrees import static
from mxfp.attention._centers import as_center, less
from mxfp.attention._tokens import REGISTER_FORMATS, Tokens, rotate
from mxfp.backends.ampere.support import declines_target

_MOST_BYTES = 2**15  # Of a row's new keys. One block holds them, and the values, in registers.
_MOST_FLOATS = 2**12


class Rows(NamedTuple):
    """How full the rows are, or one row is. `oldest` is None unless they are rings."""

    lengths: Any
    oldest: Any


class Appended(NamedTuple):
    stored: list[Tokens]
    rows: Rows
    newest: jax.Array
    overflowed: jax.Array
    center: jax.Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Append:
    """`length` new tokens for each row, of which `counts` [B] are real, or else all.

    Attributes:
      stored: the keys, and any values.
      new: the tokens for each of `stored`, in its format, or floats if the kernel `rounds` them.
      newest, overflowed: as in `KVCache`. Writing over `newest` spares a donated cache a new
        buffer at each step.
      center: [B, K, 1, H], if the keys are floats from which it is still to be subtracted.
      in_keys: how many of a key's first channels are its value too. Those are not centered.
      rotates: the keys are floats, which still need their Hadamard rotation.
    """

    stored: list[Tokens]
    new: list[Tokens]
    rows: Rows
    newest: jax.Array
    overflowed: jax.Array
    center: jax.Array | None
    counts: Any
    length: int = static()
    capacity: int = static()
    in_keys: int = static()
    rotates: bool = static()

    @property
    def before(self) -> Appended:
        return Appended(self.stored, self.rows, self.newest, self.overflowed, self.center)

    def advanced(self, rows: Rows, counts: Any) -> Rows:
        """A row without room, or with an impossible count, stays as it is."""
        room = self.capacity if rows.oldest is None else 2**30
        fits = (counts >= 0) & (counts <= self.length) & (rows.lengths + counts <= room)
        lengths = rows.lengths + jnp.where(fits, counts, 0)
        if rows.oldest is None:
            return Rows(lengths, None)
        return Rows(lengths, jnp.maximum(rows.oldest, lengths - self.capacity))


def slots_of(positions: jax.Array, rows: Rows, slots: int) -> tuple[jax.Array, jax.Array]:
    """Where these tokens go in rows that have `advanced`, and whether the rows keep them."""
    if rows.oldest is None:
        return positions, positions < rows.lengths
    return positions % slots, (positions < rows.lengths) & (positions >= rows.oldest)


def center_keys(
    k: jax.Array, center: jax.Array, lengths: jax.Array, in_keys: int
) -> tuple[jax.Array, jax.Array]:
    """New keys less their rows' centers, and those centers. An empty row takes a new one."""
    if k.shape[1] == 0:
        return k, center
    first = jnp.pad(as_center(k[:, 0, :, in_keys:]), [(0, 0), (0, 0), (in_keys, 0)])
    center = jnp.where(lengths[:, None, None, None] == 0, first[:, :, None], center)
    return less(k, center.swapaxes(1, 2)), center


def _scatter(problem: Append, target: Target) -> Appended:
    before, length, end = problem.rows, problem.length, problem.stored[0].length
    counts = jnp.full_like(before.lengths, length) if problem.counts is None else problem.counts
    rows, new = problem.advanced(before, counts), iota(length)[None]
    columns = jax.tree.map(lambda x: x[:, None], rows)
    slots, is_kept = slots_of(before.lengths[:, None] + new, columns, end)

    def written(old: Tokens, tokens: Tokens) -> Tokens:
        if tokens.format != old.format:
            tokens = Tokens.of(tokens.values, old.format, Placement.of(None, tokens), "reference")
        return old.written(tokens, jnp.where(is_kept, slots, end + new))

    (k, *v), center = problem.new, problem.center
    if center is not None:
        floats, center = center_keys(k.values, center, before.lengths, problem.in_keys)
        k = Tokens.holding(floats)
    k = Tokens.holding(rotate(k.values)) if problem.rotates else k
    stored, taken = list(map(written, problem.stored, (k, *v))), rows.lengths - before.lengths
    newest = jnp.stack([jnp.full_like(taken, length), taken], axis=1)
    return Appended(stored, rows, newest, problem.overflowed | (taken != counts), center)


def rounds(stored: Tokens, length: int) -> bool:
    """Whether the kernel can round `length` new floats a row itself, which saves a launch."""
    is_few = nominal(length) * stored.heads * stored.dim <= _MOST_FLOATS
    return stored.format in REGISTER_FORMATS and stored.dim % 32 == 0 and is_few


def _kernel_declines(problem: Append, target: Target) -> str | None:
    leaves = jax.tree.leaves(problem.stored)
    if any(tokens.format is None for tokens in problem.stored):
        return "a cache of floats must stay differentiable"
    widths, heads = [x.shape[3] * x.dtype.itemsize for x in leaves], problem.stored[0].heads
    if not 0 < problem.length * heads * max(widths) <= _MOST_BYTES:
        return "it is for a few tokens"
    return declines_target(target) or declines_count(heads * problem.stored[0].length, "slots")


_KERNEL = lazy("mxfp.attention.backends.ampere.append", "run")
APPEND = Operation(
    "append",
    Primitive("append"),
    (
        of_a_kernel("ampere", _KERNEL, _kernel_declines, reads_layers=True),
        in_xla("reference", "a scatter for each array", _scatter),
    ),
    inlines_xla=True,
)
