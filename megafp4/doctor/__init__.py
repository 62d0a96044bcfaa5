"""`megafp4 doctor`: what is installed, and whether each device's kernels are right."""
