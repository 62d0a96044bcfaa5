"""HTML and SVG elements. All text is escaped here, so a name can never become markup."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence


class Markup(str):
    """What `tag` has built, and need not escape again."""


def tag(name: str, *children: str, **attributes: str | float) -> Markup:
    """An element. In an attribute's name, `_` stands for `-`, and a trailing one is dropped."""
    opening = name
    for key, value in attributes.items():
        text = html.escape(value) if isinstance(value, str) else f"{round(value, 1):g}"
        opening += f' {key.rstrip("_").replace("_", "-")}="{text}"'
    inner = "".join(child if isinstance(child, Markup) else html.escape(child) for child in children)
    return Markup(f"<{opening}>{inner}</{name}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], kind: str) -> Markup:
    head = tag("tr", *(tag("th", heading) for heading in headings))
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows), class_=kind)


def number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e7 else f"{value:.{digits}g}"
