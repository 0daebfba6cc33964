"""The parts of a backend: targets, support rules, lowerings, partitions, memory and runners."""

from lowerdeck.backend import flatbuffer
from lowerdeck.backend.artifact import Artifact, Description, Memory, Session
from lowerdeck.backend.checksum import CHECKSUM_BYTES, seal, verify_checksum
from lowerdeck.backend.choices import Choice, Choices, Site
from lowerdeck.backend.definition import Backend
from lowerdeck.backend.destination import replacing
from lowerdeck.backend.estimate import Estimate, LayerEstimate, LayerTime
from lowerdeck.backend.file_io import FileTensor
from lowerdeck.backend.legalize import legalize
from lowerdeck.backend.memory import Buffer, align, in_safe_order, plan_arena
from lowerdeck.backend.options import Option
from lowerdeck.backend.partition import Region, Step, partition
from lowerdeck.backend.policy import Floats, Policy, Quantizable, Route
from lowerdeck.backend.remote import Remote
from lowerdeck.backend.rules import (
    DataRule,
    constant_bias,
    constant_weights,
    data_is,
    finite_input,
    quantized_sum_is_static,
    rank_at_most,
    shapes_are_static,
    sizes_come_from_inputs,
    sizes_fit_int32,
    two_dimensional,
    unit_steps,
)
from lowerdeck.backend.scheme import Scheme
from lowerdeck.backend.signature import (
    FunctionSession,
    Signature,
    port_from_json,
    port_to_json,
    stored_inputs,
)
from lowerdeck.backend.streamed_files import StreamedFiles
from lowerdeck.backend.support import (
    Lowering,
    LoweringTable,
    SupportRule,
    lowering,
    lowerings_in,
    support_rule,
)
from lowerdeck.backend.target import Compilation, Fallback, OutputFormat, Runner, Serializer, Target
from lowerdeck.worker import Worker, WorkerCrashError

__all__ = [
    "CHECKSUM_BYTES",
    "Artifact",
    "Backend",
    "Buffer",
    "Choice",
    "Choices",
    "Compilation",
    "DataRule",
    "Description",
    "Estimate",
    "Fallback",
    "FileTensor",
    "Floats",
    "FunctionSession",
    "LayerEstimate",
    "LayerTime",
    "Lowering",
    "LoweringTable",
    "Memory",
    "Option",
    "OutputFormat",
    "Policy",
    "Quantizable",
    "Region",
    "Remote",
    "Route",
    "Runner",
    "Scheme",
    "Serializer",
    "Session",
    "Signature",
    "Site",
    "Step",
    "StreamedFiles",
    "SupportRule",
    "Target",
    "Worker",
    "WorkerCrashError",
    "align",
    "constant_bias",
    "constant_weights",
    "data_is",
    "finite_input",
    "flatbuffer",
    "in_safe_order",
    "legalize",
    "lowering",
    "lowerings_in",
    "partition",
    "plan_arena",
    "port_from_json",
    "port_to_json",
    "quantized_sum_is_static",
    "rank_at_most",
    "replacing",
    "seal",
    "shapes_are_static",
    "sizes_come_from_inputs",
    "sizes_fit_int32",
    "stored_inputs",
    "support_rule",
    "two_dimensional",
    "unit_steps",
    "verify_checksum",
]
