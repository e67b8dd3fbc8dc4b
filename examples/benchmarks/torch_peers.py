"""PyTorch's grouped GEMMs on a job's inputs, as steps that the stopwatch can time."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mxfp

_GROUP_MULTIPLE = 16  # Its weight gradient needs aligned groups.


class Step:
    """All the work that torch has been given so far, and the `loss` that it computes."""

    def __init__(self, loss: Any = None) -> None:
        import torch

        self._loss, self._event = loss, torch.cuda.Event()
        self._event.record()

    def block_until_ready(self) -> None:
        self._event.synchronize()

    def __float__(self) -> float:
        return float(self._loss)


def can_run(package: str = "torch") -> bool:
    return jax.default_backend() == "gpu" and importlib.util.find_spec(package) is not None


def _ends(groups: jax.Array) -> Any:
    import torch

    ends = np.cumsum(np.asarray(groups)) // _GROUP_MULTIPLE * _GROUP_MULTIPLE
    return torch.tensor(ends, dtype=torch.int32, device="cuda")


def grouped_swiglu(params: Any, x: jax.Array, groups: jax.Array) -> Callable[[], Step]:
    import torch

    arrays, ends = (x, params["gate"], params["up"], params["down"]), _ends(groups)
    tokens, gate, up, down = (torch.from_dlpack(a).requires_grad_() for a in arrays)

    def step() -> Step:
        gated, linear = (torch._grouped_mm(tokens, w, ends) for w in (gate, up))
        y = torch._grouped_mm(torch.nn.functional.silu(gated) * linear, down, ends)
        torch.autograd.grad(y, (tokens, gate, up, down), y)
        return Step()

    return step


def routed_layer(k: int, trains: bool, params: Any, x: jax.Array) -> Callable[[], Step]:
    """`routed.layer`, compiled. Its groups are rounded as `_ends` rounds them."""
    import torch

    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Any, indices: Any, inverse: Any) -> Any:
            context.save_for_backward(inverse)
            return x[indices].sum(1)

        @staticmethod
        def backward(context: Any, cotangent: Any) -> Any:
            return cotangent[context.saved_tensors[0]].sum(1), None, None

    @torch.compile
    def layer(x: Any, router: Any, gate: Any, up: Any, down: Any) -> Any:
        logits, ids = torch.topk(x @ router, k)
        owners, order = ids.flatten().sort()
        places, tokens = order.argsort().view_as(ids), order[:, None] // k
        ends = torch.searchsorted(owners, torch.arange(len(up), device=x.device), right=True).int()
        ends = ends // _GROUP_MULTIPLE * _GROUP_MULTIPLE if trains else ends
        rows = Gather.apply(x, tokens, places)
        weights = Gather.apply(logits.softmax(-1).view(-1, 1), order[:, None], places.view(-1, 1))
        gated, linear = (torch._grouped_mm(rows, w, ends) for w in (gate, up))
        hidden = torch.nn.functional.silu(gated) * linear * weights
        return Gather.apply(torch._grouped_mm(hidden, down, ends), places, tokens)

    arrays = x, *(params[name] for name in ("router", "gate", "up", "down"))
    inputs = [torch.from_dlpack(a).requires_grad_(trains) for a in arrays]

    def step() -> Step:
        y = layer(*inputs)
        if trains:
            torch.autograd.grad(y, inputs, y)
        return Step()

    return step


def scaled_grouped_mm(x: mxfp.QTensor, w: mxfp.QTensor, groups: jax.Array) -> Callable[[], Step]:
    import torch

    lhs, rhs = (
        torch.from_dlpack(q.values.view(jnp.uint8)).view(torch.float8_e4m3fn) for q in (x, w)
    )
    scales, ends = [torch.from_dlpack(q.scales[..., 0]) for q in (x, w)], _ends(groups)

    def step() -> Step:
        torch._scaled_grouped_mm(lhs, rhs.mT, *scales, offs=ends, out_dtype=torch.bfloat16)
        return Step()

    return step
