"""Rewrites that make a graph simpler for every target."""
