"""Lowerdeck's backend for the XNNPACK delegate of the ExecuTorch runtime."""
