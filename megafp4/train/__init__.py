"""The trainer, which runs as `torchrun -m megafp4.train [overrides]`. Start reading at loop.py.

command/     from a command line to running ranks
loop         a whole run
step/        one batch of it
model/       the model, its optimizer and pretrained weights
logs/        the console, the run folder, speed and statistics
checkpoint/  saving and resuming
data/        from a corpus's files to batches of tokens
plan/        a model's sizes, and the memory that a run will take
runtime/     process groups, waiting for other ranks, signals and non-finite steps
config/      the settings, and the layout of a run over its ranks
"""
