"""Measurements of a wrapped model that help to choose its rules."""
