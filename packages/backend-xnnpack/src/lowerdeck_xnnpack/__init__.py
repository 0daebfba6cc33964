"""The XNNPACK backend. Lowerdeck finds it through its entry point."""
