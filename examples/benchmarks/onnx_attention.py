"""ONNX Runtime's GroupQueryAttention on a CPU: a peer, and the tests' oracle."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper


def group_query_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cache: tuple[np.ndarray, np.ndarray],
    total: int,
    sinks: np.ndarray | None = None,
    **attributes: Any,
) -> Callable[[], np.ndarray]:
    """A function that appends `k` and `v` [B, S, Hkv, D] in place, and attends.

    `cache` is [B, Hkv, capacity, D], and `total` counts its old and new tokens.
    """
    batch, length, kv_heads, _ = k.shape
    feeds = {name: x.reshape(batch, length, -1) for name, x in zip("qkv", (q, k, v), strict=True)}
    feeds |= {"past_k": cache[0], "past_v": cache[1], "last": np.full(batch, total - 1, np.int32)}
    feeds |= {"total": np.array(total, np.int32)}
    names = list(feeds) if sinks is None else [*feeds, "", "", "", "", "sinks"]
    feeds |= {} if sinks is None else {"sinks": sinks}
    outputs = {"out": np.empty_like(feeds["q"]), "present_k": cache[0], "present_v": cache[1]}
    attributes |= {"num_heads": q.shape[2], "kv_num_heads": kv_heads}
    graph = helper.make_graph(
        [
            helper.make_node(
                "GroupQueryAttention", names, outputs, domain="com.microsoft", **attributes
            )
        ],
        "attention",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    for name, x in outputs.items():
        binding.bind_output(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)

    def run(feeds: Any = feeds) -> np.ndarray:  # The binding does not keep them alive.
        session.run_with_iobinding(binding)
        return outputs["out"].reshape(q.shape)

    return run
