"""Lowerdeck's TOSA backend. Other backends build on `lowerdeck_tosa.api`."""
