"""From `torch.export` to the IR. Nothing else in Lowerdeck reads ATen graphs."""

from lowerdeck.frontend.export import Examples, Model, to_exported
from lowerdeck.frontend.guards import SizeGuards
from lowerdeck.frontend.importer import import_program
from lowerdeck.frontend.pt2e import Prequantized, find_prequantized
from lowerdeck.frontend.reference import Reference
from lowerdeck.frontend.registry import CallBuilder, Converter

__all__ = [
    "CallBuilder",
    "Converter",
    "Examples",
    "Model",
    "Prequantized",
    "Reference",
    "SizeGuards",
    "find_prequantized",
    "import_program",
    "to_exported",
]
