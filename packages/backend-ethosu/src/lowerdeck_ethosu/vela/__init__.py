"""Drives Arm's Vela compiler, which turns a TOSA graph into a command stream for the NPU."""
