"""Rewrites for the NPUs: past their limits, and into forms that take fewer cycles."""
