"""The trainer, which runs as `torchrun -m megafp4.train [overrides]`. Start reading at loop.py.

launch       starts the ranks on one machine
cli          one rank's command line
loop, step   a whole run, and one batch of it
config/      the settings, and the layout of a run over its ranks
model/       the model, its optimizer and pretrained weights
data/        from a corpus's files to batches of tokens
checkpoint/  saving and resuming
runtime/     process groups, waiting for other ranks, signals and non-finite steps
logs/        the console, the run folder, speed and statistics
plan/        a model's sizes, and the memory that a run will take
"""
