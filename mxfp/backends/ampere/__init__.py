"""Our Mosaic GPU kernels in sm80's instructions, for every NVIDIA GPU from the A100 on."""
