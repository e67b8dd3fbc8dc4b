"""Formats, rounding, packing and the QTensor. Nothing here knows of a device."""
