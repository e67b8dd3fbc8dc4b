"""Rotary position embeddings. Installed as `mxfp.rope`; it exports nothing yet."""
