"""Runs the float graph on the user's batches, and chooses each activation's range from that."""
