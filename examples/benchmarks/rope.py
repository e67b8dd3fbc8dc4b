"""RoPE beside a copy, and beside YaRN by complex numbers."""

import jax
import jax.numpy as jnp
import numpy as np

from examples.benchmarks.dot import Shape
from examples.benchmarks.harness import Contender, close_to, microseconds, print_table, race
from mxfp.rope import Rope, YarnRotaryEmbedding


def by_complex_numbers(x: jax.Array, positions: jax.Array, rope: Rope) -> jax.Array:
    """The usual way: float32 angles, and a complex product."""
    u, v = jnp.split(x, 2, axis=-1) if rope.layout == "half" else (x[..., ::2], x[..., 1::2])
    turns = jnp.exp(1j * positions[..., None, None] * rope.frequencies.astype(np.float32))
    z = jax.lax.complex(u.astype(jnp.float32), v.astype(jnp.float32)) * turns
    pairs = jnp.stack([z.real, z.imag], axis=-1 if rope.layout == "interleaved" else -2)
    return pairs.reshape(x.shape).astype(x.dtype)


def layouts(shapes: list[Shape] | None) -> None:
    """Each layout on bf16 [2, T, N, H]; a shape is T x N x H."""
    for length, heads, dim in shapes or [(8192, 32, 128)]:
        x = jax.random.normal(jax.random.key(0), (2, length, heads, dim), jnp.bfloat16)
        arguments = x, jnp.tile(jnp.arange(length), (2, 1))
        pairwise = YarnRotaryEmbedding(dim, pairwise=True)
        entries = {
            f"**`{layout}`**": (Rope(dim, layout=layout),) * 2
            for layout in ("half", "interleaved", "interleaved_to_half")
        }
        entries["**YaRN, `pairwise=True`**"] = pairwise, pairwise.rope
        entries["YaRN by complex numbers"] = (
            lambda x, positions, rope=pairwise.rope: by_complex_numbers(x, positions, rope),
            pairwise.rope,
        )
        contenders = [Contender("copy", jnp.negative, (x,), close_to(-x, 0))]
        for name, (fn, rope) in entries.items():
            expected = jax.jit(by_complex_numbers)(*arguments, rope)
            contenders.append(Contender(name, fn, arguments, close_to(expected, 0.01)))
        timings = race(contenders)
        rows = (
            [name, microseconds(timing.seconds), f"{timings['copy'].seconds / timing.seconds:.0%}"]
            for name, timing in timings.items()
        )
        print_table(f"RoPE on bf16 {list(x.shape)}", ["", "µs", "of copy bandwidth"], rows)
