"""Lowerdeck's backend for Cadence HiFi DSPs."""
