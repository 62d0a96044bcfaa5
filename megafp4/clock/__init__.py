"""Where training stands, and what the open `with` blocks say to a layer."""

from megafp4.clock.position import (
    PassCounter,
    Position,
    at,
    at_fixed_address,
    emulated_captures,
    hash64,
    is_capturing,
    keep_table_on,
    manual_seed,
    noise_table,
    on_host,
    position_at,
    set_sequence_part,
    state,
    step,
)

__all__ = [
    "PassCounter",
    "Position",
    "at",
    "at_fixed_address",
    "emulated_captures",
    "hash64",
    "is_capturing",
    "keep_table_on",
    "manual_seed",
    "noise_table",
    "on_host",
    "position_at",
    "set_sequence_part",
    "state",
    "step",
]
