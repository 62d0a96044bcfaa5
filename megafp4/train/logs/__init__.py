"""What a run reports: console lines, the files in its folder, and quantization statistics."""
