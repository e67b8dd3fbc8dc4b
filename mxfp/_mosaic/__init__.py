"""What all the Mosaic GPU kernels share."""
