"""Lowerdeck's backend for Arm's Ethos-U NPUs."""
