"""How each operator is written in TOSA for an NPU, and when that is allowed."""
