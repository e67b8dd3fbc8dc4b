"""Optimizers for optax that keep their state in few bits."""

from mxfp import _pickles
from mxfp.optim._adamw import AdamWState, adamw

__all__ = ["AdamWState", "adamw"]
_pickles.use_public_names(__name__)
