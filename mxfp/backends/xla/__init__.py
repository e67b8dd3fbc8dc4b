"""The back ends that are written in plain XLA."""
