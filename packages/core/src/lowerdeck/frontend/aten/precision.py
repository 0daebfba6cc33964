"""The `Precision` that import gives to all the nodes that a PyTorch operator becomes."""

from torch._ops import OpOverload

from lowerdeck.ir import Precision
from lowerdeck.ir.ops.aten_call import aten_name

_LAYER_NORMS = ("layer_norm", "native_layer_norm")
_OPERATORS = {
    Precision.SEQUENCE: ("lstm", "gru", "rnn_tanh", "rnn_relu"),
    Precision.GATED: ("lstm", "gru", "lstm_cell", "gru_cell"),
    Precision.NORMALIZATION: (
        *_LAYER_NORMS,
        *("rms_norm", "group_norm", "native_group_norm", "instance_norm"),
        *("batch_norm", "_native_batch_norm_legit_no_training"),
    ),
    Precision.AVERAGE: (
        *("avg_pool1d", "avg_pool2d", "avg_pool3d"),
        *("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"),
        *("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    ),
    Precision.FAST_SUM: (*_LAYER_NORMS, "log_softmax", "_log_softmax"),
    Precision.EMBEDDING: ("embedding",),
}


def precision_of(operator: OpOverload) -> Precision:
    """Return the precision flags for the nodes that implement a PyTorch operator."""
    name, precision = aten_name(operator), Precision.DEFAULT
    for flag, names in _OPERATORS.items():
        if name in names:
            precision |= flag
    return precision
