"""Runs the trainer's own step at a model's real shapes with nothing computed, and notes what a B200 would be given."""
