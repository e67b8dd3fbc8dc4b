"""The one problem that every back end of attention solves."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mxfp._arrays import iota
from mxfp._numerics.formats import Format
from mxfp._ops.routing import protocol
from mxfp._ops.routing.devices import Target
from mxfp._pytrees import static
from mxfp.attention._centers import Centers, have_offsets, shifts_of, through_shifts
from mxfp.attention._tokens import Tile, Tokens


class Span(NamedTuple):
    """A run of queries or of keys. Those before `first` belong to the previous run."""

    start: jax.Array | int
    size: int
    first: jax.Array | int = 0

    @classmethod
    def at(cls, index: jax.Array, size: int, length: int) -> "Span":
        """That run of `size`. The last is moved back, to end at `length`."""
        return cls(jnp.minimum(index * size, length - size), size, index * size)

    @property
    def indices(self) -> jax.Array:
        return self.start + iota(self.size)

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        """This part of `x`, unless `x` broadcasts along `axis`."""
        return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, self.start, self.size, axis)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PageTable:
    """Each row's keys lie in the pages `ids` [B, P] of `size` slots, in that order.

    All ids are within the storage, and together the pages have a multiple of 128 slots.
    """

    ids: jax.Array
    size: int = static()

    @property
    def length(self) -> int:
        return self.ids.shape[1] * self.size

    def slots(self, columns: Span) -> jax.Array:
        """[B, columns]"""
        page, offset = jnp.divmod(columns.indices.astype(jnp.int32), self.size)
        return jnp.take(self.ids, page, axis=1, mode="clip") * self.size + offset[None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visibility:
    """Which keys each query sees. An array that is None restricts nothing.

    Attributes:
      mask: booleans that broadcast to [B, N, T, S].
      segments: of the queries [B, T] and of the keys [B, S].
      shares_ids: those are the same array.
      query_lengths, key_lengths: [B].
      newest: if the queries are a row's last keys, how many there are, with any padding.
      appended: [B, 2], as `KVCache.newest`. It stands in for `query_lengths`, which would take a
        launch to compute.
      invalid_rows: [B], booleans. These rows give NaN.
      blocks: [B, T, K, count], the ids of the only blocks of `block_size` keys to read. They
        are distinct, and descend to any padding of -1.
      pages: where the keys lie, if not one after another. Rows may then share one storage.
      query_starts: [B], where each row's queries start, if they are packed: see `packing`.
      ranges: [B, T], each query's first key and one past its last, in place of all other bounds.
      left, right: how many keys before and after its own position a query sees.
    """

    mask: jax.Array | None = None
    segments: tuple[jax.Array, jax.Array] | None = None
    query_lengths: jax.Array | None = None
    key_lengths: jax.Array | None = None
    appended: jax.Array | None = None
    invalid_rows: jax.Array | None = None
    blocks: jax.Array | None = None
    pages: PageTable | None = None
    query_starts: jax.Array | None = None
    ranges: tuple[jax.Array, jax.Array] | None = None
    newest: int | None = static(default=None)
    block_size: int = static(default=128)
    left: int | None = static(default=None)
    right: int | None = static(default=None)
    shares_ids: bool = static(default=False)

    @property
    def real_queries(self) -> jax.Array | None:
        """[B]: how many are not padding."""
        if self.appended is None or self.newest is None:
            return self.query_lengths
        length, real = (self.appended[..., i] for i in range(2))
        return jnp.where(length == self.newest, real, self.newest)

    @property
    def offsets(self) -> jax.Array | None:
        """[B]: the position of the first query among the keys, unless that is 0."""
        if self.newest is None:
            return None
        assert self.key_lengths is not None
        return self.key_lengths - (self.newest if (real := self.real_queries) is None else real)

    @property
    def first_keys(self) -> jax.Array | int:
        """[B]: none of a row's queries sees a key before this."""
        if self.left is None or (offsets := self.offsets) is None:
            return 0
        return jnp.maximum(offsets - self.left, 0)

    def bounds(self, queries: jax.Array, keys: int) -> tuple[jax.Array, jax.Array]:
        """For each of `queries`, its first key and one past its last, as [B or 1, queries]."""
        if self.ranges is not None:
            return self.ranges[0][:, queries], self.ranges[1][:, queries]
        return self.bounds_by(lambda x: x[:, None], queries[None], keys)

    def bounds_by(
        self, line_up: Callable[[jax.Array], jax.Array], queries: jax.Array, keys: int
    ) -> tuple[jax.Array, jax.Array]:
        """`bounds` in any shape: `line_up` broadcasts a number for each row to `queries`."""
        xp, offsets, real = queries.__array_namespace__(), self.offsets, self.real_queries
        at = queries if offsets is None else queries + line_up(offsets)
        low = xp.zeros_like(at) if self.left is None else xp.maximum(at - self.left, 0)
        high = (
            xp.full_like(at, keys) if self.right is None else xp.clip(at + self.right + 1, 0, keys)
        )
        if self.key_lengths is not None:
            high = xp.minimum(high, line_up(self.key_lengths))
        if real is not None:
            high = xp.where(queries < line_up(real), high, 0)
        return xp.where(low < high, low, keys), xp.where(low < high, high, 0)

    def from_page(self, first: jax.Array, pages: PageTable) -> "Visibility":
        """The same for keys in `pages`, which leave out each row's pages before its `first`."""
        assert self.key_lengths is not None
        lengths = self.key_lengths - first * pages.size
        return dataclasses.replace(self, key_lengths=lengths, pages=pages)

    def fill_invalid(self, x: jax.Array, value: float = jnp.nan) -> jax.Array:
        """`x` [B, T, N, H], with `value` in the `invalid_rows` rows."""
        return (
            x
            if self.invalid_rows is None
            else jnp.where(self.invalid_rows[:, None, None, None], value, x)
        )

    def sees(self, rows: Span, columns: Span, keys: int, heads: int) -> jax.Array:
        """Booleans that broadcast to [B, N, rows, columns]."""
        low, high = (bound[:, None, :, None] for bound in self.bounds(rows.indices, keys))
        at = columns.indices[None, None, None]
        seen = (at >= jnp.maximum(low, columns.first)) & (at < high)
        if self.mask is not None:
            seen &= columns.of(rows.of(self.mask, 2), 3)
        if self.segments is not None:
            own, others = rows.of(self.segments[0], 1), columns.of(self.segments[1], 1)
            seen &= own[:, None, :, None] == others[:, None, None]
        if self.blocks is not None:
            ids = rows.of(self.blocks, 1).swapaxes(1, 2)[..., None]
            chosen = (ids == at[None] // self.block_size).any(axis=3)
            seen &= chosen.repeat(heads // chosen.shape[1], axis=1)
        return seen


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionProblem:
    """Attention of q [B, T, N, H] over K heads of S keys. A back end never sees an empty one.

    Attributes:
      v: None if the values are the first `value_dim` channels of the keys.
      bias: float32 that broadcasts to [B, N, T, S].
      sinks: [N] logits that join each softmax, and have no value.
      quantize_in_kernel: q, and k and v unless they are stored, are floats still, which a
        `prepared` method rounds to this format itself. While a back end is being chosen they are
        rounded, and this says that they need not be.
      precise: the caller has asked for the highest precision.
    """

    q: Tokens
    k: Tokens
    v: Tokens | None
    bias: jax.Array | None
    sinks: jax.Array | None
    visibility: Visibility
    centers: Centers
    quantize_in_kernel: Format | None = static()
    precise: bool = static()
    scale: float = static()
    softcap: float | None = static()
    value_dim: int = static()
    out_dtype: np.dtype = static()

    @property
    def batch(self) -> int:
        return self.q.values.shape[0]

    @property
    def is_packed(self) -> bool:
        return self.visibility.query_starts is not None

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.q.heads // self.k.heads

    @property
    def key_count(self) -> int:
        """S, which with pages is not the length of the storage."""
        return self.visibility.pages.length if self.visibility.pages else self.k.length

    @property
    def operands(self) -> list[Tokens]:
        return [tokens for tokens in (self.q, self.k, self.v) if tokens]

    @property
    def shifts(self) -> jax.Array | None:
        """[B, N, T]: what each query's scores lack, since the keys are centered, if that counts."""
        vectors, shifts = self.centers.vectors, self.centers.shifts
        if vectors is None or shifts is not None:
            return shifts
        return shifts_of(self.q.values, vectors, self.scale).mT

    def through_shifts(self, slopes: jax.Array, rows: Span) -> jax.Array:
        """The gradient [B, rows, N, H] in some queries, from that in their shifts."""
        assert self.centers.vectors is not None
        return through_shifts(slopes, rows.of(self.centers.vectors, 2), self.scale)

    def declines_bf16(self) -> str | None:
        """Why `auto` should not round its weights to bf16."""
        if self.precise and self.out_dtype.itemsize > 2:
            return f"it multiplies in bfloat16, but {self.out_dtype} has the highest precision"
        return None

    def _window(self, tokens: Tokens, columns: Span) -> Tokens:
        if pages := self.visibility.pages:
            return tokens.take(pages.slots(columns))
        return tokens.window(columns.start, columns.size)

    def without_pages(self) -> "AttentionProblem":
        """The same problem, on a copy of each row's keys and values in their order."""
        if self.visibility.pages is None:
            return self
        window = functools.partial(self._window, columns=Span(0, self.key_count))
        visibility = dataclasses.replace(self.visibility, pages=None)
        k, v = window(self.k), self.v and window(self.v)
        return dataclasses.replace(self, k=k, v=v, visibility=visibility)

    def keys_and_values(self, columns: Span, dtype: np.dtype) -> tuple[Tile, Tile]:
        """Zeros stand for tokens before a row's window or past its length, which may hold NaN."""

        def read(tokens: Tokens) -> Tile:
            tile = self._window(tokens, columns).tile(dtype)
            if (lengths := self.visibility.key_lengths) is None:
                return tile
            at, first = columns.indices[None, None], self.visibility.first_keys
            live = (at >= jnp.reshape(first, (-1, 1, 1))) & (at < lengths[:, None, None])
            return Tile(jnp.where(live[..., None], tile.values, 0), jnp.where(live, tile.scales, 0))

        return self._read_both(read)

    def gather(self, at: jax.Array, live: jax.Array, dtype: np.dtype) -> tuple[Tile, Tile]:
        """The keys and values `at` [B, K, rows, columns], or zeros where those are not `live`."""
        batch, head = (lax.broadcasted_iota(jnp.int32, at.shape, axis) for axis in (0, 1))

        def read(tokens: Tokens) -> Tile:
            places = jnp.where(live, at, tokens.length)
            index = (batch, head, places) if tokens.head_major else (batch, places, head)
            picked = jax.tree.map(
                lambda x: lax.collapse(x.at[index].get(mode="fill", fill_value=0), 2, 4), tokens
            )
            values, scales = dataclasses.replace(picked, head_major=True).tile(dtype)
            return Tile(values.reshape(*at.shape, -1), scales.reshape(at.shape))

        return self._read_both(read)

    def _read_both(self, read: Callable[[Tokens], Tile]) -> tuple[Tile, Tile]:
        k = read(self.k)
        v = k._replace(values=k.values[..., : self.value_dim]) if self.v is None else read(self.v)
        return k, v

    def adjust(
        self, scores: jax.Array, shifts: jax.Array | None, bias: jax.Array | None
    ) -> jax.Array:
        """Shifts scaled scores, caps them, and then adds their part of the bias."""
        if shifts is not None:
            scores += shifts[..., None]
        if self.softcap:
            scores = self.softcap * jnp.tanh(scores / self.softcap)
        return scores if bias is None else scores + bias


def finite(x: jax.Array) -> jax.Array:
    """For the backward pass's queries, since a padded one may hold NaN.

    One that sees a key still spoils the gradients, through its result.
    """
    return jnp.where(jnp.isfinite(x), x, 0)


@jax.custom_batching.custom_vmap
def anywhere(flags: jax.Array) -> jax.Array:
    """`flags.any()`, over the examples of a `vmap` too. Or its `cond` would run both branches."""
    return flags.any()


anywhere.def_vmap(lambda _, __, flags: (anywhere(flags), False))


class Solution(NamedTuple):
    out: jax.Array  # [B, T, N, value_dim]
    lse: jax.Array  # [B, N, T]: the log of each softmax's denominator, or -inf.

    def row_term(self, cotangent: jax.Array) -> jax.Array:
        """[B, N, T]: each query's mean, by its weights, of the cotangent times a value."""
        return (cotangent.astype(jnp.float32) * self.out.astype(jnp.float32)).sum(axis=3).mT

    def blurs_row_term(self, kv_heads: int) -> jax.Array:
        """[B, K]: whether the results are so alike that their rounding hides their spread."""
        return have_offsets(self.out, 5).reshape(len(self.out), kv_heads, -1).any(axis=2)

    def shares_of(self, sinks: jax.Array) -> jax.Array:
        """[B, N, T]: the weight of each query's sink."""
        return jnp.where(self.lse == -jnp.inf, 0, jnp.exp(sinks[None, :, None] - self.lse))


class Gradients(NamedTuple):
    """In the dequantized operands, whose dtypes they have. k and v are [B, S, K, ...]."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    bias: jax.Array | None

    def cast_for(self, problem: AttentionProblem) -> "Gradients":
        operands = problem.q, problem.k, problem.v or problem.k
        q, k, v = (x.astype(tokens.dtype) for x, tokens in zip(self[:3], operands, strict=True))
        return Gradients(q, k, v, self.bias)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend(protocol.Backend):
    """A back end whose methods give a `Solution`, with its backward pass.

    Attributes:
      encoder: if it is asked for by name, the back end of `quantize` that rounds its tokens.
    """

    gradients: Callable[[AttentionProblem, Target, Solution, jax.Array], Gradients]
    encoder: str = "reference"
