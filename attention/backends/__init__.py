"""The back ends of attention. Each solves `protocol.AttentionProblem`.

Offsets in keys and values magnify what the backward pass rounds, so each may add work:

- `tiled` makes a second pass over the keys, except in float32 on a CPU.
- The flash kernels run the queries' kernel twice with `blocks`, a cache, two arrays of
  `segment_ids`, or segments or a window without causality. In bf16, they also do if neighbouring
  results are nearly alike.
- `cudnn` subtracts the mean key if the keys are quantized or have offsets. Unquantized, with
  results that are nearly alike, it repeats the forward pass on the values less their mean.
"""
