"""The graph IR: types, values, operators, and ways to build, print, check and run them."""

from lowerdeck.ir import dims, ops
from lowerdeck.ir.builder import Builder
from lowerdeck.ir.checker import check_graph
from lowerdeck.ir.copying import copy_module, copy_nodes
from lowerdeck.ir.dims import Dim, Expr, Shape, Symbol
from lowerdeck.ir.graph import Graph, Method, Module, Node, Port, State, Value
from lowerdeck.ir.interpreter import run_graph, run_node
from lowerdeck.ir.nesting import close, inline, passed_operands, updated_operands
from lowerdeck.ir.op import Op, Trait, operator
from lowerdeck.ir.ops.movement import with_size
from lowerdeck.ir.origin import Origin
from lowerdeck.ir.precision import Precision
from lowerdeck.ir.quantization import Quantization
from lowerdeck.ir.text import format_graph
from lowerdeck.ir.types import TensorType, dtype_name, raw_bytes

__all__ = [
    "Builder",
    "Dim",
    "Expr",
    "Graph",
    "Method",
    "Module",
    "Node",
    "Op",
    "Origin",
    "Port",
    "Precision",
    "Quantization",
    "Shape",
    "State",
    "Symbol",
    "TensorType",
    "Trait",
    "Value",
    "check_graph",
    "close",
    "copy_module",
    "copy_nodes",
    "dims",
    "dtype_name",
    "format_graph",
    "inline",
    "operator",
    "ops",
    "passed_operands",
    "raw_bytes",
    "run_graph",
    "run_node",
    "updated_operands",
    "with_size",
]
