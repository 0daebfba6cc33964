"""Helpers for testing a backend against PyTorch."""

from lowerdeck.testing.checks import as_module, assert_close, check

__all__ = ["as_module", "assert_close", "check"]
