"""Checks to run before a long training."""
