"""Translates the ATen graph of one `ExportedProgram` into an IR method.

`importer` handles the program's inputs, stored tensors and outputs. It has `fx_graphs` visit the
nodes, which hands each `torch.cond` to `cond` and each operator call to `calls`. A call is
translated by one of the `converters`, or else through torch's own decomposition of the operator,
or else it is kept as an `aten` node.
"""
