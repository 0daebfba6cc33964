"""Works around Vela's faults: the operators that it miscompiles, and its slow memory allocation."""
