"""Tables that print as text, and show as HTML in a notebook."""

import html
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias


class Table(NamedTuple):
    """Cells under a header. The columns that are named in `numeric` align right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()


Part: TypeAlias = Table | str


def _as_text(part: Part) -> str:
    if isinstance(part, str):
        return part
    lines = [part.header, *part.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = [">" if name in part.numeric else "<" for name in part.header]
    template = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(template.format(*cells).rstrip() for cells in lines)


def _as_html(part: Part) -> str:
    if isinstance(part, str):
        return f"<div>{html.escape(part)}</div>"
    sides = ["right" if name in part.numeric else "left" for name in part.header]

    def line(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(sides, map(html.escape, cells), strict=True)
        tagged = (
            f'<{tag} style="text-align:{side};padding:.2em .6em">{cell}</{tag}>'
            for side, cell in pairs
        )
        return f"<tr>{''.join(tagged)}</tr>"

    body = "\n".join(line("td", cells) for cells in part.rows)
    return f"<table><thead>{line('th', part.header)}</thead><tbody>\n{body}\n</tbody></table>"


def as_html(parts: Sequence[Part]) -> str:
    # The classes keep Jupyter from reading a name with dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_as_html, parts))}</div>'


class Printable:
    """A result that shows its `_parts`, in a terminal and in a notebook."""

    def _parts(self) -> Sequence[Part]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(map(_as_text, self._parts()))

    def _repr_html_(self) -> str:
        return as_html(self._parts())
