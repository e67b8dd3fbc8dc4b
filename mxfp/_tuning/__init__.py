"""Runs a model on data, to monitor it, calibrate it or choose its rules."""
