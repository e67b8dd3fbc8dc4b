"""What the weight-only GEMMs of `hopper` and `ampere` share: all but how they fill shared memory.

Both compute the transposed product, so that the weight is the tensor cores' register operand and
there can be as few as 8 tokens.
"""
