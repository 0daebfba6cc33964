"""ExecuTorch's `.pte` container and its fallback kernels, for every backend that emits one."""

from lowerdeck.pte.build import PteBuild, pte_serializer
from lowerdeck.pte.data import DataSegments
from lowerdeck.pte.delegate import Delegate, Payload, region_of
from lowerdeck.pte.emitter import BodyEmitter, KernelEmitter
from lowerdeck.pte.fallback import KERNEL_ADVICE, RUNTIME_KERNELS
from lowerdeck.pte.loops import scan_by_repeated_calls
from lowerdeck.pte.reader import describe, read_program
from lowerdeck.pte.session import PteFile, PteSession, pte_runner, stepping_runner
from lowerdeck.pte.stepper import DelegateCall, DelegateData
from lowerdeck.pte.weights_file import SEPARATE_WEIGHTS

__all__ = [
    "KERNEL_ADVICE",
    "RUNTIME_KERNELS",
    "SEPARATE_WEIGHTS",
    "BodyEmitter",
    "DataSegments",
    "Delegate",
    "DelegateCall",
    "DelegateData",
    "KernelEmitter",
    "Payload",
    "PteBuild",
    "PteFile",
    "PteSession",
    "describe",
    "pte_runner",
    "pte_serializer",
    "read_program",
    "region_of",
    "scan_by_repeated_calls",
    "stepping_runner",
]
