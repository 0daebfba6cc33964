"""From `torch.export` to the IR. Nothing else in Lowerdeck reads ATen graphs."""

from lowerdeck.frontend.registry import CallBuilder, Converter

__all__ = ["CallBuilder", "Converter"]
