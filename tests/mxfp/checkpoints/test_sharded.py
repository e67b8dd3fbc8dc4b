import json
import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_array_equal

import mxfp
from tests.support import oracle


@pytest.fixture
def mesh():
    return jax.make_mesh((4, 2), ("a", "b"), devices=jax.devices("cpu"))


@pytest.mark.parametrize("spec", [P("a"), P(None, "a"), P("b", None, "a"), P(None, None, "b"), P()])
def test_a_tree_goes_from_one_sharding_to_another(spec, mesh, tmp_path, rng):
    x = rng.normal(size=(4, 8, 192)).astype("f")
    tree = {"x": [x], "q": mxfp.quantize(x, "nvfp4"), "key": jax.random.split(jax.random.key(1), 4)}
    tree = jax.device_put(tree, mxfp.leaf_shardings(tree, jax.NamedSharding(mesh, P("a"))))
    mxfp.save(path := tmp_path / "tree", tree)
    asked = {}

    def shardings(name, shape):
        asked[name] = shape
        return None if name == "key" else spec

    with jax.set_mesh(mesh):
        loaded = mxfp.load(path, shardings)
    assert asked == {"x/0": x.shape, "q": x.shape, "key": (4,)}
    for array in (loaded["x"][0], loaded["q"].values):
        assert array.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 3)
    assert_array_equal(loaded["x"][0], x)
    assert_array_equal(jax.device_get(loaded["q"]).dequantize(), oracle.fake_quantize(x, "nvfp4"))
    assert_array_equal(*(jax.random.key_data(t["key"]) for t in (loaded, tree)))


def test_only_shardings_decides(mesh, tmp_path):
    mxfp.export(
        tmp_path, {"w.weight": mxfp.quantize(jnp.ones((6, 64))), "bias": jnp.ones(6)}, readers=[]
    )
    with jax.set_mesh(mesh):
        loaded = mxfp.load(tmp_path)
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(loaded)} == {1}
    with pytest.raises(ValueError, match=r"'bias', of shape \(6,\)"):
        mxfp.load(tmp_path, lambda name, shape: jax.NamedSharding(mesh, P("a")))
    with pytest.raises(TypeError, match="set_mesh"):
        mxfp.load(tmp_path, lambda name, shape: P("a"))
    with pytest.raises(TypeError, match="must be a function"):
        mxfp.load(tmp_path, {"bias": None})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("count", [1, 2])
def test_a_process_reads_and_holds_only_its_share(count, tmp_path, rng):
    values = rng.integers(256, size=(8192, 8192), dtype=np.uint8)
    scales = np.ones((8192, 512), jnp.float8_e8m0fnu)
    q = mxfp.QTensor(values, scales, None, mxfp.FORMATS["mxfp4"], -1, np.dtype("f"))
    mxfp.export(folder := tmp_path / "model", {"rows.weight": q, "columns.weight": q})
    with socket.create_server(("localhost", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, pathlib.Path(__file__).with_name("measure_load.py"), folder]
    processes = [
        subprocess.Popen([*command, *map(str, (count, i, port))], stdout=subprocess.PIPE)
        for i in range(count)
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    share = (folder / "model.safetensors").stat().st_size / count
    for i, output in enumerate(outputs):
        result = json.loads(output.splitlines()[-1])
        print(f"memory {result['memory'] / share:.3f}, read {result['read'] / share:.3f}")
        assert max(result["memory"], result["read"]) < 1.2 * share
        expected = [np.split(values, count, axis)[i].sum() for axis in (0, 1)]
        assert [result["sums"][f"{name}.weight"] for name in ("rows", "columns")] == expected
        assert ("Orbax" in str(result["refusal"])) == (count > 1)
