"""Keeps the scales and integers of a model that another tool has quantized."""
