"""The zeroed memory in which a kernel gathers its amaxes, so that no memset need come first (see amax_tally.cuh)."""

import threading
from typing import Any

import torch

from megafp4.backends.cuda.paths import MOST_GROUPS

_WORDS = 2**20
#: Where the arguments of each kernel that takes a tally hold its `QuantizeArgs`.
_TAKES_TALLY = {"amax": False, "encode": False, "encode_produced": True, "place_rows": True}


class Tallies:
    """Hands out parts of one buffer on `device`, so that no two kernels that could run at once get the same."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._buffer = torch.zeros(_WORDS, dtype=torch.int32, device=device)
        self._address, self._used = self._buffer.data_ptr(), 0
        self._of_stream: dict[int, int] = {}
        self._lock = threading.Lock()

    def address(self, kernel: str, args: Any, stream: int, is_captured: bool) -> int:
        """Return the tally for one launch, or 0 to have it clear its amaxes with a memset."""
        if kernel not in _TAKES_TALLY or (groups := (args[0] if _TAKES_TALLY[kernel] else args)[1].size) > MOST_GROUPS:
            return 0
        if is_captured:  # a replay may run on any stream
            return self._take(groups)
        return self._of_stream.get(stream) or self._of_stream.setdefault(stream, self._take(MOST_GROUPS))

    def _take(self, groups: int) -> int:
        with self._lock:
            start, self._used = self._used, self._used + 1 + 2 * groups
        return self._address + 4 * start if start + 1 + 2 * groups <= _WORDS else 0
