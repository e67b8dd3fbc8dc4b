"""The rewrites that make a wrapped model fast and small."""
