"""The memory-bound kernels, which quantize, fold and transpose."""
