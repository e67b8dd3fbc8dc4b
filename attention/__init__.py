"""Quantized attention. Installed as `mxfp.attention`; it exports nothing yet."""
