import dataclasses
import functools
import json
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import mxfp
from mxfp.attention import KVCache
from tests.support import oracle

DATA = pathlib.Path(__file__).parents[2] / "data/checkpoints"
X = (np.arange(3 * 37, dtype=np.float32).reshape(3, 37) - 50) / 7
E4M3 = np.full((130, 4), 448, ml_dtypes.float8_e4m3fn)
NAMES = {
    "uint8": "U8",
    "float32": "F32",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "int8": "I8",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "uint32": "U32",
}


def write(path, tensors, metadata=None):
    """A safetensors file, from the format's description."""
    header, end = {"__metadata__": metadata}, 0
    for name, x in tensors.items():
        header[name] = {
            "dtype": NAMES[x.dtype.name],
            "shape": x.shape,
            "data_offsets": [end, end := end + x.nbytes],
        }
    text = json.dumps(header).encode()
    path.write_bytes(
        len(text).to_bytes(8, "little") + text + b"".join(x.tobytes() for x in tensors.values())
    )
    return path


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def test_a_tree_comes_back_bit_for_bit(tmp_path):
    tree = {
        "formats": [mxfp.quantize(X, format, axis=i % 2) for i, format in enumerate(mxfp.FORMATS)],
        "a/b": np.array([2**60]),
        "a": {"b": X.T, "": (None, [], {}, 1.5, "naïve", {3: jnp.bfloat16(np.nan), 4: E4M3})},
    }
    mxfp.save(path := tmp_path / "tree.safetensors", tree)
    assert_same(mxfp.load(path), tree)
    assert_array_equal(safetensors.numpy.load_file(path)["a/b"], [2**60])
    mxfp.save(path, jax.random.key(5))
    assert mxfp.load(tmp_path) == jax.random.key(5)


def test_version_1_still_opens():
    tree = mxfp.load(DATA / "version1.safetensors")
    assert_same(tree["rest"], (X, {0: None, 1: "text"}))
    assert len(tree["formats"]) == 12
    for format, q in tree["formats"].items():
        assert_allclose(q.dequantize(), oracle.fake_quantize(X, format), rtol=1e-6)


def test_a_killed_or_refused_save_leaves_the_old_file(tmp_path):
    mxfp.save(path := tmp_path / "x.safetensors", X)
    with pytest.raises(TypeError, match="'a/0', a set"):
        mxfp.save(path, {"a": [{1}]})
    assert list(tmp_path.iterdir()) == [path]
    die = "import mxfp, os, sys; os.fsync = lambda _: os._exit(9); mxfp.save(sys.argv[1], [])"
    assert subprocess.run([sys.executable, "-c", die, path]).returncode == 9
    assert_same(mxfp.load(path), X)


def test_save_replaces_another_programs_file_only_on_request(tmp_path):
    path = write(tmp_path / "model.safetensors", {"w": X})
    with pytest.raises(FileExistsError, match="overwrite=True"):
        mxfp.save(path, [1])
    assert_same(mxfp.load(path), {"w": X})
    mxfp.save(path, [1], overwrite=True)
    assert mxfp.load(path) == [1]
    path.write_bytes(b"")  # As tempfile leaves it.
    mxfp.save(path, [2])
    assert mxfp.load(path) == [2]


def nested(depth, wrap):
    return functools.reduce(lambda tree, _: wrap(tree), range(depth), mxfp.quantize(X))


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}])
def test_the_deepest_tree_that_is_saved_loads(wrap, tmp_path):
    mxfp.save(path := tmp_path / "x", nested(100, wrap))
    for depth in (101, 400, 5000):
        with pytest.raises(ValueError, match="100 levels"):
            mxfp.save(path, nested(depth, wrap))
    assert_same(mxfp.load(path), nested(100, wrap))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda q: dataclasses.replace(q, tensor_scale=None),
        lambda q: dataclasses.replace(q, scales=q.scales[:1]),
        lambda q: dataclasses.replace(q, values=None),
        lambda q: jax.tree.map(lambda x: x.astype(jnp.float32), q),
        lambda q: jax.tree.map(lambda x: x.size, q),
    ],
)
def test_a_qtensor_that_would_not_load_is_not_saved(spoil, tmp_path):
    with pytest.raises(ValueError, match="Cannot save 'w'"):
        mxfp.save(tmp_path / "x", {"w": spoil(mxfp.quantize(X, "nvfp4"))})


def test_a_stack_of_caches_is_refused(tmp_path):
    caches = jax.vmap(lambda _: KVCache.create(2, 4, 8, 32))(jnp.arange(3))
    with pytest.raises(ValueError, match="one for each layer"):
        mxfp.save(tmp_path / "x", caches)


def test_durations_are_refused(tmp_path):
    with pytest.raises(TypeError, match="is no number"):
        mxfp.save(tmp_path / "x", np.ones(2, "timedelta64[s]"))


def test_a_name_that_load_takes_for_an_index_is_refused(tmp_path):
    with pytest.raises(ValueError, match="index"):
        mxfp.save(tmp_path / "tree.json", X)


def test_orbax(tmp_path):
    import orbax.checkpoint

    tree = {format: mxfp.quantize(X, format) for format in ("mxfp4", "nvfp4", "fp8")}
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        checkpointer.wait_until_finished()
        assert_same(
            checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, tree)), tree
        )


@pytest.mark.parametrize(
    ("folder", "format"),
    [
        ("nvfp4a16", "nvfp4"),
        ("mxfp4a16", "mxfp4"),
        ("mxfp8a16", "mxfp8"),
        ("fp8", "fp8_tensor"),
        ("fp8_dynamic", "fp8"),
        ("fp8_block", "fp8_block2d"),
    ],
)
def test_files_from_compressed_tensors(folder, format):
    q = mxfp.load(DATA / folder)["0.weight"]
    assert q.format.name == format
    # The package may decompress to bf16.
    assert_allclose(q.dequantize("float32"), np.load(DATA / "expected.npz")[folder], rtol=2**-7)


def test_other_published_layouts(tmp_path):
    tensors = {
        "mlp_blocks": np.full((2, 3, 90, 16), 0x21, np.uint8),
        "mlp_scales": np.full((2, 3, 90), 128, np.uint8),
        "deepseek.weight": E4M3,
        "deepseek.weight_scale_inv": np.array([[2**-9], [1]], ml_dtypes.bfloat16),
        "modelopt.weight": np.full((1, 8), 0xF3, np.uint8),
        "modelopt.weight_scale": E4M3[:1, :1],
        "modelopt.weight_scale_2": np.float32(0.5),
    }
    loaded = mxfp.load(write(tmp_path / "model.safetensors", tensors))
    assert loaded.keys() == {"mlp", "deepseek.weight", "modelopt.weight"}
    assert loaded["mlp"].dequantize()[1, 2, :2].tolist() == [1, 2]
    assert_array_equal(loaded["mlp"] @ jnp.ones(2880, jnp.float32), np.full((2, 3), 4320))
    assert loaded["deepseek.weight"].dequantize()[127:129, 0].tolist() == [0.875, 448]
    assert loaded["modelopt.weight"].dequantize()[0, :2].tolist() == [336, -1344]


@pytest.mark.parametrize(
    ("tensors", "metadata", "words"),
    [
        ({"a.weight": E4M3}, None, "a.weight_scale' is missing"),
        ({"a.weight": E4M3, "a.weight_scale_inv": X}, None, "do not fit"),
        (
            {"a.weight_packed": E4M3.view("u1"), "a.weight_scale": E4M3.view("u1")},
            None,
            "needs scales",
        ),
        ({"a.weight_packed": X.view("i4"), "a.weight_scale": X}, None, "unknown"),
        ({"a.qweight": X.view("i4")}, None, "unknown"),
        ({"a.weight": X}, {"mxfp.version": "2"}, "version 2"),
    ],
)
def test_bad_files_are_named(tensors, metadata, words, tmp_path):
    with pytest.raises(ValueError, match=rf"tensor 'a\.\w+' of .*bad\.safetensors.*{words}"):
        mxfp.load(write(tmp_path / "bad.safetensors", tensors, metadata))


def test_a_truncated_file(tmp_path):
    whole = write(path := tmp_path / "cut.safetensors", {"a": X, "b": X}).read_bytes()
    for length, words in (
        (-1, "'b' of .*cut.*truncated"),
        (20, "cut.*truncated"),
        (0, "cut.*truncated"),
    ):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=words):
            mxfp.load(path)


def test_an_index_follows_links_but_cannot_leave_its_folder(tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    (folder / "1.safetensors").symlink_to(write(tmp_path / "blob", {"a.weight": E4M3}))
    write(folder / "2.safetensors", {"a.weight_scale": np.float32(2)})

    def load(place):
        places = {"a.weight": place, "a.weight_scale": "2.safetensors"}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        return mxfp.load(folder)

    assert load("1.safetensors")["a.weight"].dequantize()[0, 0] == 896
    for place, words in (
        ("../blob", "outside"),
        (str(tmp_path / "blob"), "outside"),
        ("3", "missing"),
    ):
        with pytest.raises(ValueError, match=f"'a.weight'.*{words}"):
            load(place)
