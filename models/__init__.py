"""The models that tests, benchmarks and examples share."""
