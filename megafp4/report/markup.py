"""HTML and SVG elements. All text is escaped here, so a name can never become markup."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence


class Markup(str):
    """A string of finished HTML, which `tag` includes without escaping it again."""


def tag(name: str, *children: str, **attributes: str | float) -> Markup:
    """Return the element `name` with its `children` and `attributes`. Whatever is not `Markup` is escaped.

    In an attribute's name, `_` stands for `-`, and a trailing one is dropped, as in `class_`.
    """
    opening = name
    for key, value in attributes.items():
        text = html.escape(value) if isinstance(value, str) else f"{round(value, 1):g}"
        opening += f' {key.rstrip("_").replace("_", "-")}="{text}"'
    inner = "".join(child if isinstance(child, Markup) else html.escape(child) for child in children)
    return Markup(f"<{opening}/>" if name == "img" else f"<{opening}>{inner}</{name}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], kind: str) -> Markup:
    """Return a table with `headings` above the cells of `rows`. `kind` is its CSS class."""
    head = tag("tr", *(tag("th", heading) for heading in headings))
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows), class_=kind)


def number(value: float, digits: int = 3) -> str:
    """Return `value` as short text, with `digits` significant digits. Larger values below 1e7 are written in full."""
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e7 else f"{value:.{digits}g}"
