"""Turns text, JSON Lines and Megatron's .bin/.idx into memory-mapped tokens."""
