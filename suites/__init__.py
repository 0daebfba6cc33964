"""Breadth, measured on test suites and models that others wrote. See docs/coverage.md."""
