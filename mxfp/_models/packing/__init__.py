"""Packing a model's weights as its matmuls read them."""
