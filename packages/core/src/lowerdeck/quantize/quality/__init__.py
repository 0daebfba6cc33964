"""Measures what quantization has done to a model's outputs and layers."""
