"""Quantizing a whole model by rewriting its jaxpr.

Patching JAX's functions instead would leak through its trace cache: a matmul would be
quantized or not depending on what was traced before.
"""
