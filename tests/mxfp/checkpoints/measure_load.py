"""Loads a folder over CPU devices, and prints the cost as JSON. It needs Linux's /proc.

Arguments: the folder, the number of processes, this one's index, and the coordinator's port.
"""

import json
import pathlib
import re
import sys

import jax
import numpy as np

import mxfp


def counter(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", pathlib.Path("/proc/self", file).read_text())[1])


def main(folder, count, index, port):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8 // count)
    if count > 1:
        address = f"localhost:{port}"
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    mesh = jax.make_mesh((8,), ("x",))

    def shardings(name, shape):
        return jax.NamedSharding(mesh, jax.P(None, "x") if "columns" in name else jax.P("x"))

    memory, read = counter("status", "VmRSS"), counter("io", "rchar")
    tensors = mxfp.load(folder, shardings)
    memory, read = 1024 * (counter("status", "VmHWM") - memory), counter("io", "rchar") - read
    sums = {
        name: sum(int(np.asarray(s.data).view("u1").sum()) for s in q.values.addressable_shards)
        for name, q in tensors.items()
    }
    try:
        mxfp.save(pathlib.Path(folder).with_name("saved"), tensors)
        refusal = None
    except ValueError as error:
        refusal = str(error)
    print(json.dumps({"memory": memory, "read": read, "sums": sums, "refusal": refusal}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
