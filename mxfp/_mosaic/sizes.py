"""Sizes that the hardware fixes. This imports no Mosaic, so planning works on any jax."""

SLAB = 64  # Rows of one wgmma.
COLUMNS = 128
STEP = 128  # Bytes along K in a stage: one swizzled row of shared memory.
DEPTH = 32  # Bytes along K of one wgmma, which in fp8 is one MX block.
STEP_BLOCKS = STEP // DEPTH
SHARED_BYTES = 227 * 1024  # The most that one block may have.
