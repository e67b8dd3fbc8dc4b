"""Attention as Flax layers."""
