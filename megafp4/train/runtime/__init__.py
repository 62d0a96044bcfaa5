"""What surrounds the training steps: process groups, signals, optional packages and non-finite values."""
