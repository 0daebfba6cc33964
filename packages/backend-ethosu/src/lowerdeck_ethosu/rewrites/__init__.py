"""Rewrites that bring operators within the NPUs' limits, or make them take fewer cycles."""
