"""The back ends. This package is internal: choose one with `backend=` and ask `explain`."""
