"""Rewrites of what no kernel takes into what one does."""
