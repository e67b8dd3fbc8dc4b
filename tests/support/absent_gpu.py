"""Compiles programs for an NVIDIA GPU that this machine lacks, and lists what they launch.

It needs JAX's CUDA plugin and ptxas, but no driver. Nothing is autotuned, and cuDNN is never asked
whether it has a kernel for a call.
"""

import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from mxfp._ops.routing.devices import resolve_target

_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) "
    r"(?P<opcode>[a-z-]+)\((?P<operands>[^)]*)\)(?P<rest>.*)",
    re.MULTILINE,
)
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([\d,]*)\](?:\{[^}]*?(?:E\((\d+)\))?\})?")
_SECTOR = 32  # The fewest bytes that memory sends.


def device(kind):
    """One of this kind, as XLA's compiler describes it to itself."""
    target = resolve_target(kind)
    sizes = {
        "core_count": target.multiprocessors,
        "memory_bandwidth": target.bandwidth * 10**9,
        "shared_memory_per_block_optin": target.shared_bytes,
        "shared_memory_per_core": target.shared_bytes + 1024,
        "shared_memory_per_block": 48 * 1024,
        "threads_per_core_limit": 2048 if target.sm % 10 == 0 and target.sm < 120 else 1536,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.8,
        "l2_cache_size": 40 * 2**20,
        "device_memory_size": 40 * 2**30,
        **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
        **dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1),
        "block_dim_limit_x": 2**31 - 1,
        **dict.fromkeys(("runtime_version", "driver_version"), '"13.0.0"'),
        "dnn_version": '"9.20.0"',
    }
    own_features = "feature_extension: ACCELERATED_FEATURES" * (target.sm >= 90)
    capability = f"major: {target.sm // 10} minor: {target.sm % 10} {own_features}"
    config = f"""
        platform_name: "CUDA" device_description_str: "{kind}"
        dnn_version_info {{ major: 9 minor: 20 }}
        gpu_device_info {{
            {" ".join(f"{name}: {value}" for name, value in sizes.items())}
            cuda_compute_capability {{ {capability} }}
        }}"""
    topology = topologies.get_topology_desc(kind, "cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


class Launch(NamedTuple):
    """Our kernel, a library's call or a "fusion", and the bytes that it reads and writes."""

    name: str
    bytes: int


def _sizes(type):
    """The elements and the bits of each, for every array in an HLO type."""
    for _, bits, shape, packed_bits in _ARRAY.findall(type):
        count = math.prod(int(size) for size in shape.split(",") if size)
        yield count, int(packed_bits or max(int(bits or 8), 8))


def _bytes(type):
    return sum(count * bits // 8 for count, bits in _sizes(type))


def _bytes_read(fused):
    """Each parameter counts once, and whole unless it is only gathered from."""

    def read(source):
        readers = [
            x for x in fused if f"%{source['name']}" in re.findall(r"%[\w.-]+", x["operands"])
        ]
        if any(x["opcode"] != "gather" for x in readers):
            return _bytes(source["type"])
        return min(
            _bytes(source["type"]), sum(next(_sizes(x["type"]))[0] for x in readers) * _SECTOR
        )

    return sum(read(x) for x in fused if x["opcode"] == "parameter")


def _name(attributes):
    target = re.search(r'custom_call_target="([^"]+)"', attributes)
    if target and target[1].startswith("mosaic_gpu"):
        return re.search(r"mxfp_[a-z_]*[a-z]", attributes)[0]
    return target[1] if target else "copy"


def _launches(computations, name):
    instructions = computations[name]
    types = {f"%{x['name']}": x["type"] for x in instructions}
    for x in instructions:
        callees = re.findall(r"(?:calls|to_apply|body)=%([\w.-]+)", x["rest"])
        if x["opcode"] == "fusion":
            yield Launch("fusion", _bytes_read(computations[callees[0]]) + _bytes(x["type"]))
        elif x["opcode"] in ("custom-call", "copy"):
            arrays = x["type"], *map(types.get, set(re.findall(r"%[\w.-]+", x["operands"])))
            yield Launch(_name(x["rest"]), sum(map(_bytes, arrays)))
        elif x["opcode"] in ("call", "while"):
            yield from _launches(computations, callees[0])


def launches(gpu, fn, *types):
    """Compiles `fn` for `gpu`. A loop's body counts once."""
    mesh = jax.sharding.Mesh([gpu], ("gpu",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(fn, in_shardings=jax.NamedSharding(mesh, jax.P())).lower(*types)
    text = lowered.compile({"xla_gpu_enable_triton_gemm": False}).as_text()
    bodies = re.findall(r"^(ENTRY )?%(\S+) .*?\{$(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    computations = {name: list(_INSTRUCTION.finditer(body)) for _, name, body in bodies}
    return list(_launches(computations, next(name for is_entry, name, _ in bodies if is_entry)))
