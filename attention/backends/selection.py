"""What the back ends of `select_blocks` share. This imports no Mosaic, so it works on any jax."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxfp._arrays import ceil_div
from mxfp._pytrees import static

INVISIBLE = -(2**31)  # A rank below that of -inf.
MAX_KERNEL_K = 32  # A lane of a warp keeps each winner.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection:
    scores: jax.Array  # float32 [rows, blocks]
    visible: jax.Array  # [rows]
    k: int = static()
    init_blocks: int = static()
    local_blocks: int = static()

    def rank(self, bits: jax.Array, ids: jax.Array, visible: jax.Array) -> jax.Array:
        """Integers that sort as the scores with these `bits` do. Floats would flush subnormals."""

        def of(score: float) -> int:
            return int(np.sign(score)) * int(np.float32(abs(score)).view(np.int32))

        size = bits & 0x7FFFFFFF
        # Each constant comes second, or Mosaic treats the result as unsigned.
        ranks = jnp.where(size <= of(np.inf), jnp.where(bits >= 0, size, -size), of(-1e30))
        ranks = jnp.where(ids >= self.init_blocks, ranks, of(1e30))
        ranks = jnp.where(ids < visible - self.local_blocks, ranks, of(1e29))
        return jnp.where(ids < visible, ranks, INVISIBLE)


class Geometry(NamedTuple):
    """A warp ranks each chunk of a row. Several chunks' winners are merged by another launch."""

    tile: int
    chunks: int


def selector_geometry(capacity: int) -> Geometry:
    """The kernel's launch for rows of `capacity` blocks. It never changes a result."""
    tile = 128 if capacity <= 512 else 256 if capacity <= 2048 else 512
    return Geometry(tile, max(1, ceil_div(capacity, tile)))
