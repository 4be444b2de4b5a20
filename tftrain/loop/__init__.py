"""The training loop. Start reading at `epochs.py`."""
