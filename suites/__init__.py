"""Operator coverage, on suites and models that others wrote. See docs/coverage.md."""
