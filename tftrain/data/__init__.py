"""Sources of batches, the position in them, and reading ahead."""
