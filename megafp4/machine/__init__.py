"""What megafp4 asks of the machine and of the packages on it. Nothing here knows of NVFP4."""
