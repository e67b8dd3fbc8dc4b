"""A helper for dataclasses that are pytrees."""

import dataclasses
from typing import Any


def static(**kwargs: Any) -> Any:
    """A dataclass field that belongs to the tree's structure, not to its leaves."""
    return dataclasses.field(metadata={"static": True}, **kwargs)
