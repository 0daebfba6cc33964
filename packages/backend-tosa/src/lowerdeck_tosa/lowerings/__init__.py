"""How each operator of the IR is written in TOSA, and when that is allowed."""
