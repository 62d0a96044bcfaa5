"""Takes apart the names under which statistics are logged."""

import functools
import re
from typing import NamedTuple

_KEY = re.compile(r"stats/(.*?)(?:/expert(\d{1,6}))?(?:/(activation|weight|gradient))?/([^/]+)", re.DOTALL)


class StatisticKey(NamedTuple):
    """The parts of a logged name, which has the form `stats/<layer>[/expert<i>][/<tensor>]/<statistic>`."""

    layer: str
    expert: int | None
    tensor: str | None
    statistic: str


@functools.cache  # every logged step has the same tens of thousands
def parse_key(name: str) -> StatisticKey | None:
    """Return the parts of `name`, or None if it is not that of a statistic."""
    if (match := _KEY.fullmatch(name)) is None:
        return None
    layer, expert, tensor, statistic = match.groups()
    return StatisticKey(layer, None if expert is None else int(expert), tensor, statistic)
