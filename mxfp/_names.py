"""Checks a name that a user chose from a list."""

import difflib
from collections.abc import Collection


def check_name(kind: str, name: object, known: Collection[str]) -> None:
    """Raises a ValueError that lists the choices unless `name` is one of them."""
    if isinstance(name, str) and name in known:
        return
    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"Unknown {kind} {name!r}.{guess} Choose one of: {', '.join(known)}.")
