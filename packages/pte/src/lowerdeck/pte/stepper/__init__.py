"""Runs a saved `.pte` one instruction at a time, for delegates that the stock runtime lacks."""

from lowerdeck.pte.stepper.method import DelegateCall, DelegateData, Stepper

__all__ = ["DelegateCall", "DelegateData", "Stepper"]
