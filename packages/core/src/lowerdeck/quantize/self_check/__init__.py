"""Checks a compile's quantized result, and mends or refuses a broken one."""
