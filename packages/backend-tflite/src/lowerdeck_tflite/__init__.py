"""Lowerdeck's backend for LiteRT and TensorFlow Lite Micro."""
