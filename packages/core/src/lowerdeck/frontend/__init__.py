"""From `torch.export` to the IR. Nothing else in Lowerdeck reads ATen graphs."""

from lowerdeck.frontend.export import Examples, Model, to_exported
from lowerdeck.frontend.guards import SizeGuards
from lowerdeck.frontend.importer import import_methods, import_program
from lowerdeck.frontend.methods import Methods, Source, by_method, to_sources
from lowerdeck.frontend.pt2e import Prequantized, find_prequantized
from lowerdeck.frontend.reference import Reference
from lowerdeck.frontend.registry import CallBuilder, Converter

__all__ = [
    "CallBuilder",
    "Converter",
    "Examples",
    "Methods",
    "Model",
    "Prequantized",
    "Reference",
    "SizeGuards",
    "Source",
    "by_method",
    "find_prequantized",
    "import_methods",
    "import_program",
    "to_exported",
    "to_sources",
]
