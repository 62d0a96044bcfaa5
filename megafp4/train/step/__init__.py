"""One step: its forward and backward passes, their replay as a CUDA graph, and its row of metrics."""
