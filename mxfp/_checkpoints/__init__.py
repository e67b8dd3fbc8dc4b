"""Saving and loading: our own safetensors files, and published checkpoints."""
