"""Finding, resuming and saving a run."""
