"""The GEMM of float activations with a packed weight."""
