"""Weights files, state files, retention, and the run folder."""
