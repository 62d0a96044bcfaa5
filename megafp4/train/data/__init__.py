"""Turns a corpus's files into shuffled batches of token sequences."""
