"""Each helper that is written in PTX, on a Hopper, against its twin in the interpreter."""

import functools
import importlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxfp._numerics.formats import E4M3, ELEMENTS
from tests.support import hardware

pytestmark = [hardware.needs_kernels, hardware.needs_hopper]
BF16 = jnp.bfloat16


@pytest.fixture
def m():
    """The helpers, which an older jax cannot import."""
    names = ["accesses", "bf16x2", "fragments", "intrinsics", "launch", "registers"]
    names += ["copies", "transfers", "warpgroups", "wgmma"]
    modules = {name: f"mxfp._mosaic.{name}" for name in names}
    modules["plgpu"] = "jax.experimental.pallas.mosaic_gpu"
    modules["geometry"] = "mxfp.backends.quantize.geometry"
    modules["vectors"] = "mxfp.attention.backends.ampere.vectors"
    return types.SimpleNamespace(**{k: importlib.import_module(v) for k, v in modules.items()})


def check_twins(m, body, inputs, out, rtol=0, **options):
    """`body(out, *inputs)` writes into a copy of `out`."""

    def kernel(_, *refs, **scratch):
        body(*refs[:-1], **scratch)

    def run(*arrays):
        unused = [jax.ShapeDtypeStruct((4,), jnp.int32)]
        return m.launch.launch(kernel, arrays, unused, (1,), in_place=1, **options)[1]

    with m.plgpu.force_gpu_interpret_mode(), jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(jax.jit(functools.partial(run))(out, *inputs))  # A trace of its own.
    assert (expected != out).any()
    actual = np.asarray(jax.jit(run)(out, *inputs))
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol)


def small(rng, *shape, dtype=BF16):
    """Whole numbers, whose sums of products are exact."""
    return rng.integers(-3, 4, shape).astype(np.float32).astype(dtype)


def load_words(m, ref, dtype=jnp.uint32):
    size = ref.shape[1] * ref.dtype.itemsize
    return m.accesses.load(ref, m.registers.index() * size, size, dtype)


def store_words(m, ref, words):
    words = m.registers.regroup(np.ravel, words)
    m.accesses.store(ref, m.registers.index() * (ref.shape[1] * 4), words)


def pairs(m, words):
    return m.registers.regroup(lambda x: x.reshape(-1, 2), words)


OF_WORDS = {
    "regroup": lambda m, x: m.registers.regroup(lambda x: x[[3, 0, 0, 2]], x),
    "exchange": lambda m, x: m.registers.exchange(x, 5),
    "transpose": lambda m, x: m.fragments.transpose(x),
    "across_warp": lambda m, x: m.registers.across_warp("min", x.astype(jnp.int32)),
    "pick_bytes": lambda m, x: m.bf16x2.join(0xB26C, pairs(m, x)),
    "repeat_halves": lambda m, x: m.bf16x2.repeat_halves(x),
    "e4m3": lambda m, x: m.bf16x2.decode(x, ELEMENTS["e4m3"]),
    "e2m1": lambda m, x: m.bf16x2.decode(x, ELEMENTS["e2m1"]),
    "e2m1 by bytes": lambda m, x: m.bf16x2.decode(x, ELEMENTS["e2m1"], by_bytes=True),
    "int8": lambda m, x: m.bf16x2.decode(x, ELEMENTS["int8"]),
    "int4": lambda m, x: m.bf16x2.decode_int4(x),
    "e5m2": lambda m, x: m.bf16x2.decode(x, ELEMENTS["e5m2"]),
    "encode_e4m3": lambda m, x: m.vectors.encode_e4m3((x >> 22).astype(jnp.float32) / 2 - 32, True),
    "seldom": lambda m, x: m.bf16x2.times_power(
        x & 0x3FFFBFFF | 0x1000100, 3, m.registers.place()[0] & 1
    ),
    "bf16 halves": lambda m, x: m.vectors.widen_halves(x & 0x3FFF3FFF | 0x1000100, BF16),
    "f16 halves": lambda m, x: m.vectors.widen_halves(x & 0x3FFFBFFF, jnp.float16),
    "scales": lambda m, x: m.bf16x2.decode_scales(x & 0x7E007E, "e4m3"),
}


@pytest.mark.parametrize("name", OF_WORDS)
def test_instructions(m, name, rng):
    def body(out, words):
        store_words(m, out, OF_WORDS[name](m, load_words(m, words)))

    check_twins(
        m, body, [rng.integers(2**32, size=(128, 4), dtype="u4")], np.zeros((128, 16), "u4")
    )


def test_pack_and_multiply(m, rng):
    def body(out, floats):
        words = m.bf16x2.pack(pairs(m, load_words(m, floats, jnp.float32)))
        store_words(m, out, m.bf16x2.multiply(words, m.registers.exchange(words, 1)))

    check_twins(m, body, [rng.normal(size=(128, 8)).astype("f")], np.zeros((128, 4), "u4"))


@pytest.mark.parametrize("size", [1, 2, 8, 32])
def test_loads_and_stores_by_rows(m, size, rng):
    def body(out, data):
        thread = m.registers.index()
        words = m.accesses.load(data, (thread & 1) * size, size, rows=thread >> 1)
        m.accesses.store(out, jnp.where(thread & 7 == 3, -1, 32), words, 127 - thread, size)

    check_twins(m, body, [rng.integers(256, size=(64, 64), dtype="u1")], np.zeros((128, 16), "u4"))


def test_one_warp_reads_anothers_registers(m, rng):
    def body(out, floats, shared):
        m.accesses.publish(shared, load_words(m, floats, jnp.float32))
        store_words(m, out, m.accesses.published_by(3 - m.registers.place()[0], shared))

    x, scratch = rng.normal(size=(128, 4)).astype("f"), {"shared": m.plgpu.SMEM((4, 128), "f")}
    check_twins(m, body, [x], 0 * x, scratch_types=scratch)


@pytest.mark.parametrize(
    ("shape", "swizzled"), [((128, 128), True), ((8, 128), False), ((128, 4), False)]
)
def test_a_copy_is_zero_past_the_edges(m, shape, swizzled, rng):
    def body(out, data, buffer):
        m.copies.start(data, (jnp.int32(45), jnp.int32(16)), buffer, swizzled)
        m.copies.commit()
        m.copies.wait(0)
        thread = m.registers.index()
        rows, columns = thread & shape[0] - 1, (thread & ~7) & shape[1] - 1
        store_words(m, out, m.accesses.load_shared(buffer, rows, columns, 4, swizzled))

    buffer = m.plgpu.SMEM(shape, jnp.uint8, transforms=(m.wgmma.SWIZZLE,) * swizzled)
    data, out = rng.integers(1, 256, (50, 80), "u1"), np.ones((128, 1), "u4")
    check_twins(m, body, [data], out, scratch_types={"buffer": buffer})


def test_mma(m, rng):
    def body(out, a, b):
        a, b = (m.registers.regroup(lambda x: x.reshape(-1, 4), load_words(m, x)) for x in (a, b))
        store_words(m, out, m.fragments.mma(a, b, m.registers.full((2, 4, 2), 1)))

    check_twins(m, body, [small(rng, 128, 16), small(rng, 128, 32)], np.zeros((128, 16), "f"))


def check_in_shared_memory(m, body, matrices, out):
    """`body` gets each of `matrices` as a stack of swizzled panels."""
    scratch = {"panels": [m.warpgroups.panels((), *x.shape, x.dtype) for x in matrices]}
    copies = sum(x.shape[0] for x in scratch["panels"])

    def copy_first(out, *sources, panels, barrier):
        for source, stack in zip(sources, panels, strict=True):
            for i in range(stack.shape[0]):
                columns = slice(i * stack.shape[2], (i + 1) * stack.shape[2])
                m.plgpu.copy_gmem_to_smem(source.at[:, columns], stack.at[i], barrier)
        m.plgpu.barrier_wait(barrier)
        body(out, *panels)

    scratch["barrier"] = m.plgpu.Barrier(num_arrivals=copies)
    check_twins(m, copy_first, matrices, out, scratch_types=scratch)


@pytest.mark.parametrize("transposed", [None, False, True])
def test_loads_from_shared_memory(m, transposed, rng):
    def body(out, panels):
        thread, registers = m.registers.index(), m.registers
        plain = functools.partial(m.accesses.load_shared, size=4, swizzled=True, skips=(0, 8))
        matrices = functools.partial(m.accesses.load_matrices, transposed=transposed)
        load = plain if transposed is None else matrices
        rows, columns = (registers.stack([x]) for x in (thread & 63, (thread >> 5) * 32 + 16))
        store_words(m, out, load(panels.at[0], rows, columns))

    data = rng.integers(256, size=(64, 128), dtype="u1")
    check_in_shared_memory(m, body, [data], np.zeros((128, 4), "u4"))


@pytest.mark.parametrize("lhs", ["memory", "registers", "words"])
@pytest.mark.parametrize(("dtype", "by_rows"), [(E4M3, False), (BF16, False), (BF16, True)])
def test_the_tensor_cores_product(m, lhs, dtype, by_rows, rng):
    depth = 128 // np.dtype(dtype).itemsize

    def body(out, a, b):
        if lhs == "registers":
            a = m.transfers.load_window(a.at[0], (0, 1), m.plgpu.Layout.WGMMA, swizzled=True)
        elif lhs == "words":
            thread = m.registers.spread(m.registers.index(), m.registers.full((2, depth // 8), 0))
            a = m.fragments.as_matrix(((thread & 3) * 0x200040 + 0x3F803F80).astype(jnp.uint32))
            a = a.astype(jnp.float32).astype(dtype)
        product = functools.partial(m.wgmma.tensor_core_product, a, b, by_rows=by_rows)
        total = m.wgmma.await_product(product(product(pending=True), pending=True))
        store_words(m, out, m.fragments.from_matrix(total))

    shapes = (64, depth), (depth, 128) if by_rows else (128, depth)
    matrices = [small(rng, *shape, dtype=dtype) for shape in shapes]
    check_in_shared_memory(m, body, matrices, np.zeros((128, 64), "f"))


@pytest.mark.parametrize("dtype", [E4M3, BF16, jnp.float32])
def test_a_slab_leaves_through_swizzled_buffers(m, dtype, rng):
    def body(out, x, buffers):
        slab = m.transfers.load_window(x, (0, 1), m.plgpu.Layout.WGMMA)
        m.warpgroups.store_slab(slab, buffers.at[0], out, (slice(None),), 0)
        m.plgpu.wait_smem_to_gmem(0)

    scratch = {"buffers": m.warpgroups.store_buffers(1, np.dtype(dtype))}
    x = small(rng, 64, 128, dtype="f")
    check_twins(m, body, [x], np.zeros(x.shape, dtype), scratch_types=scratch)


@pytest.mark.parametrize("dtype", [BF16, jnp.float32])
def test_some_rows_of_a_slab_leave_without_tma(m, dtype, rng):
    def body(out, x, buffers):
        slab = m.transfers.load_window(x, (0, 1), m.plgpu.Layout.WGMMA)
        corner, lines = (tuple(map(jnp.int32, pair)) for pair in ((4, 128), (7, 41)))
        m.warpgroups.store_some_rows(slab, buffers.at[0], out, corner, lines)

    scratch = {"buffers": m.warpgroups.store_buffers(1, np.dtype(dtype))}
    x = small(rng, 64, 128, dtype="f")
    check_twins(m, body, [x], np.full((50, 216), 9, dtype), scratch_types=scratch)


@pytest.mark.parametrize(("dtype", "thread"), [(BF16, (2, 1, 32)), (np.float16, (1, 1, 16))])
def test_largest_pairs(m, dtype, thread, rng):
    geometry = m.geometry.Geometry((1, 4, 1), (1, thread[2], 32 // thread[2]), thread)
    whole, short = geometry.layout(), geometry.layout(width=4)

    def body(out, x):
        pairs = m.intrinsics.largest_pairs(
            m.transfers.load_window(x, (0, 1, 2), whole), whole, short
        )
        m.transfers.store_window(out, (0, 1, 2), short, jnp.abs(pairs))

    x = (rng.normal(size=geometry.shape) * 2.0 ** rng.integers(-4, 4, geometry.shape)).astype(dtype)
    x[0, 0, 3], x[0, 1, 20], x[0, 2] = np.nan, -np.inf, 0
    check_twins(m, body, [x], np.zeros((*x.shape[:2], 4), dtype))


def test_a_patch_is_turned_rounded_and_cropped(m, rng):
    geometry = m.geometry.across_rows(32, transposes=True)
    by_rows, by_columns = geometry.layout(0), geometry.layout(2)

    def body(out, x):
        corner = jnp.int32(16), jnp.int32(32)
        patch = m.transfers.load_patch(x, (1, 0), corner, geometry.shape, by_rows)
        patch = m.intrinsics.rearrange(patch, by_rows, by_columns)
        patch = m.intrinsics.round_to_carriers(patch, ELEMENTS["e4m3"])
        patch = m.intrinsics.reinterpret(patch, jnp.uint8, by_columns, by_columns)
        m.transfers.store_patch(out, (0, 1), corner, (), by_columns, patch)

    x = (rng.normal(size=(64, 40)) * 4.0 ** rng.integers(-6, 6, (64, 40))).astype("f")
    check_twins(m, body, [x], np.full((48, 80), 7, "u1"))


@pytest.mark.parametrize("is_noisy", [False, True])
def test_round_to_int8(m, is_noisy, rng):
    def body(out, x, noise):
        layout = m.plgpu.Layout.WGMMA
        x, noise = (m.transfers.load_window(ref, (0, 1), layout) for ref in (x, noise))
        rounded = m.intrinsics.round_to_int8(x, layout, noise if is_noisy else None)
        m.transfers.store_window(out, (0, 1), layout, rounded.astype(jnp.float32))

    x = rng.integers(-280, 280, (64, 64)) / 128 * rng.choice([1, 1 + 2**-23, 2**-30], (64, 64))
    noise = rng.choice([0, 2**-23, 0.5, 1 - 2**-23], x.shape)
    check_twins(m, body, [x.astype("f"), noise.astype("f")], np.zeros(x.shape, "f"))


def test_logistic(m, rng):
    def body(out, x):
        layout = m.plgpu.Layout.WGMMA
        logistic = m.intrinsics.quick_functions(layout).get("logistic", jax.lax.logistic)
        values = logistic(m.transfers.load_window(x, (0, 1), layout))
        m.transfers.store_window(out, (0, 1), layout, values)

    x = rng.uniform(-20, 20, (64, 16)).astype("f")
    check_twins(m, body, [x], np.zeros_like(x), rtol=4e-6)
