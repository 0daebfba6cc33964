"""Optional rewrites of operators that XNNPACK supports into equivalent ones that it runs faster."""
