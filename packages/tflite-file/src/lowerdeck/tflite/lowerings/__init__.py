"""The lowerings of the IR's operators to the format's builtin ones."""
