"""Flags that say how precisely a node must be computed, beyond what its types imply."""

import enum


class Precision(enum.Flag):
    """Facts about a node that decide how precisely it must be computed.

    Import and decompositions set them, and the nodes that a rewrite builds inherit those of the
    node that they replace. Passes, support rules and quantization policies read them.
    """

    DEFAULT = 0
    FLOAT32 = enum.auto()
    """The node must not be quantized, although it may look like a layer: an exact sum, say."""
    INTERMEDIATE = enum.auto()
    """The node is one step of a decomposition, which allows for the rounding error of its steps."""
    SEQUENCE = enum.auto()
    """The node is part of a recurrent layer over a sequence, so its error grows with each step."""
    GATED = enum.auto()
    """The node is part of an LSTM or GRU, whose state accumulates many small gated terms."""
    NORMALIZATION = enum.auto()
    """The node is part of a norm, whose inverse square root need not be exact."""
    AVERAGE = enum.auto()
    """The node is part of an average pool, which must divide its sum once, and exactly."""
    POOL_STAGE = enum.auto()
    """The node is one of several stages of an average pool: a pool, or a product with a constant.
    Where the last bit matters, the stages are summed and then divided once.
    """
    FAST_SUM = enum.auto()
    """The node is part of an operator that models run for every token, such as a layer norm. Its
    sums may have more terms before they are split, since further nodes would cost time.
    """
    EMBEDDING = enum.auto()
    """The node reads a trained embedding table, which tolerates 8 bits as a layer's weights do."""
