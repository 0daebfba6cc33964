"""Makes up for channels that are far larger than the rest of their tensor."""
