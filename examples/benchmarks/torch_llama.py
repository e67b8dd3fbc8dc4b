"""The step of `steps.py` in PyTorch, compiled block by block, and with torchao's float8."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from examples.benchmarks import models, steps


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    normed = functional.rms_norm(x.float(), gain.shape, eps=models.EPSILON)
    return normed.to(x.dtype) * gain.to(x.dtype)


def _cos_sin(sizes: models.Sizes, device: Any) -> Tensor:
    """[2, length, 1, head / 2]"""
    frequencies = models.THETA ** -(torch.arange(0, sizes.head, 2).double() / sizes.head)
    angles = torch.outer(torch.arange(sizes.length), frequencies)[:, None]
    return torch.stack([angles.cos(), angles.sin()]).to(device, torch.float32)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Weights(nn.Module):
    """Copies of gains, and of matrices [inputs, outputs] as linear layers."""

    def __init__(self, arrays: dict[str, Tensor], float8: bool):
        super().__init__()
        for name, array in arrays.items():
            member = nn.Parameter(_copy(array.t()))
            if array.ndim == 2:
                weight, member = member, nn.Linear(*array.shape, bias=False, device="meta")
                member.weight = weight
            setattr(self, name, member)
        if float8:
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            # The default recipe is tensorwise, which is the fastest.
            convert_to_float8_training(self, config=Float8LinearConfig(emulate=not array.is_cuda))


def _block(weights: Weights, x: Tensor, cos_sin: Tensor) -> Tensor:
    normed, head = _rms_norm(x, weights.attention_norm), 2 * cos_sin.shape[-1]
    q, k, v = (w(normed).unflatten(2, (-1, head)) for w in (weights.q, weights.k, weights.v))
    operands = (y.transpose(1, 2) for y in (_rotate(q, *cos_sin), _rotate(k, *cos_sin), v))
    attended = functional.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
    x = x + weights.out(attended.transpose(1, 2).flatten(2))
    normed = _rms_norm(x, weights.mlp_norm)
    return x + weights.down(functional.silu(weights.gate(normed)) * weights.up(normed))


@torch.compile(fullgraph=True, dynamic=False)
def _layer(weights: Weights, x: Tensor, cos_sin: Tensor, remat: bool) -> Tensor:
    if remat:
        return checkpoint(_block, weights, x, cos_sin, use_reentrant=False)
    return _block(weights, x, cos_sin)


@torch.compile(fullgraph=True, dynamic=False)
def _loss(weights: Weights, x: Tensor, labels: Tensor) -> Tensor:
    logits = weights.head(_rms_norm(x, weights.norm))
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


@contextlib.contextmanager
def _in_bf16(device: torch.device) -> Iterator[None]:
    attention = SDPBackend.CUDNN_ATTENTION if device.type == "cuda" else SDPBackend.MATH
    with torch.autocast(device.type, torch.bfloat16), sdpa_kernel(attention):
        yield


def _top(params: dict[str, Any], float8: bool) -> Weights:
    return Weights({"norm": params["norm"], "head": params["embedding"].T}, float8)


def trainer(
    model: steps.Model, float8: bool, params: dict[str, Any], tokens: Tensor
) -> Callable[[], Tensor]:
    """A step that trains a copy of `params`, which are as in `steps.inputs`, and gives the loss."""
    top, cos_sin = _top(params, float8), _cos_sin(model.sizes, tokens.device)
    layers = [Weights(block, float8) for block in models.unstacked(params["blocks"])]
    weights = list(nn.ModuleList([top, *layers]).parameters())
    optimizer = torch.optim.AdamW(weights, model.rate, weight_decay=steps.DECAY, fused=True)
    words, labels = (_copy(x.long()) for x in (tokens[:, :-1], tokens[:, 1:]))

    def step() -> Tensor:
        with _in_bf16(words.device):
            x = functional.embedding(words, top.head.weight).bfloat16()
            for layer in layers:
                x = _layer(layer, x, cos_sin, model.remat)
            loss = _loss(top, x, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, steps.LARGEST_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def compile_parts(model: steps.Model, float8: bool, device: str = "cuda") -> float:
    """Seconds to compile. That means running, so it is done on one block and then on the head."""
    sizes, start = model.sizes, time.perf_counter()
    shapes, _ = jax.eval_shape(lambda: steps.inputs(model._replace(layers=1)))
    params = jax.tree.map(lambda x: torch.ones((), device=device).expand(x.shape), shapes)

    def run(part: Callable[..., Tensor], weights: Weights, *others: Any) -> None:
        x = torch.randn(sizes.batch, sizes.length, sizes.width, device=device, requires_grad=True)
        with _in_bf16(x.device):
            y = part(weights, x.bfloat16(), *others)
        y.backward(torch.ones_like(y))

    (block,) = models.unstacked(params["blocks"])
    run(_layer, Weights(block, float8), _cos_sin(sizes, device), model.remat)
    torch.cuda.empty_cache()
    labels = torch.zeros(sizes.batch, sizes.length, dtype=torch.long, device=device)
    run(_loss, _top(params, float8), labels)
    gc.collect()
    torch.cuda.empty_cache()
    return time.perf_counter() - start
