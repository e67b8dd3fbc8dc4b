"""Tells the tools that measure a model which rows of each matmul are padding."""
