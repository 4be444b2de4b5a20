"""What a run shows: progress, logs, curves and pictures."""
