"""Wrapping the modules of NNX and Linen."""
