"""The trainer: `torchrun -m megafp4.train [overrides]`. Start reading at loop.py."""
