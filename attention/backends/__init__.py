"""The back ends of attention. Each solves `protocol.AttentionProblem`."""
