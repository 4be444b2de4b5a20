"""A run in memory: its options, progress, monitor and callbacks."""
