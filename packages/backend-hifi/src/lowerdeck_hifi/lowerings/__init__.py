"""Each operator's rules, and the calls that it becomes."""
