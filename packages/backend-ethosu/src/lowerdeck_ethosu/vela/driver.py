"""Runs Vela once, in memory, to compile a TOSA graph to a command stream."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from lowerdeck.backend import Worker, WorkerCrashError
from lowerdeck_ethosu.blob import Blob, IoTensor
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela import native
from lowerdeck_ethosu.vela.allocation import Placement, placements_in
from lowerdeck_ethosu.vela.errors import TimeLimitError, VelaError

_SECONDS_FOR_ANY_GRAPH, _SECONDS_PER_MEGABYTE = 60, 20


@dataclass(frozen=True)
class Operation:
    """One operation of the NPU, with Vela's estimate."""

    kind: str
    source: int | None
    """The index of the TOSA operator that this operation comes from."""
    cycles: int
    macs: int
    result: str
    """The name of the tensor that the operation writes: TOSA's name, unless Vela added it."""
    commands: Sequence[int]
    """The positions of the commands that start the operation, in words of the command stream."""


@dataclass(frozen=True)
class Schedule:
    """The settings of Vela's scheduler for one run."""

    optimize: Literal["Performance", "Size"] = "Performance"
    sram_limit: int | None = None
    """The SRAM to aim for, which Vela may exceed. The default is the system's own limit."""
    reuses_memory: bool = True
    """If false, Vela spends no time on allocation, and the memory sizes are meaningless."""


@dataclass(frozen=True)
class Compiled:
    """The result of one run of Vela."""

    schedule: Schedule
    commands: bytes
    constants: bytes
    scratch_bytes: int
    """The size of memory region 1, which holds activations, inputs and outputs."""
    fast_scratch_bytes: int
    """The size of memory region 2, the cache, if the memory mode has one."""
    sram_bytes: int
    """The size of whichever of the scratch and the fast scratch is in SRAM."""
    inputs: Sequence[IoTensor]
    """The graph's inputs in order, without any that it does not read."""
    outputs: Sequence[IoTensor]
    cycles: int
    operations: Sequence[Operation]
    """The NPU operations. Empty unless `lists_operations` was set."""
    placements: Sequence[Placement]
    """The tensors' addresses. Empty unless `lists_placements` was set."""

    def as_blob(self) -> Blob:
        return Blob(self.commands, self.constants, self.scratch_bytes, self.inputs, self.outputs)


def compile_tosa(
    tosa: bytes | bytearray,
    system: System,
    schedule: Schedule = Schedule(),
    lists_operations: bool = False,
    lists_placements: bool = False,
    time_limit: float | None = None,
) -> Compiled:
    """Compile a TOSA file with Vela.

    Raises `VelaError` if Vela refuses the graph or crashes on it, and `TimeLimitError` if it uses
    more than `time_limit` seconds of processor time.
    """
    limit = system.sram_limit if schedule.sram_limit is None else schedule.sram_limit
    options: dict[str, dict[str, object]] = {
        "compiler": {
            "output_format": "Raw",
            "cop_format": "COP1",
            "enable_db": str(lists_operations).lower(),
        },
        "scheduler": {
            "optimize": schedule.optimize,
            "arena_size_limit": limit,
            "cpu_tensor_alignment": 16,
            "tensor_allocator": "HillClimb" if schedule.reuses_memory else "LinearAlloc",
            "verbose_allocation": str(lists_placements).lower(),
        },
    }
    architecture = f"Ethos{system.npu.family.upper()}"
    seconds = time_limit or _SECONDS_FOR_ANY_GRAPH + _SECONDS_PER_MEGABYTE * len(tosa) // 10**6
    reply = _run_in_worker(
        native.Request(architecture, tosa, _system_ini(system), _ini(options), seconds)
    )
    return Compiled(
        schedule,
        reply.commands,
        reply.constants,
        reply.scratch_bytes,
        reply.fast_scratch_bytes,
        reply.fast_scratch_bytes if system.has_cache else reply.scratch_bytes,
        [IoTensor(*each) for each in reply.inputs],
        [IoTensor(*each) for each in reply.outputs],
        reply.cycles,
        _operations(reply.tables) if lists_operations else (),
        placements_in(reply.printed),
    )


def _run_in_worker(request: native.Request) -> native.Reply:
    """Run Vela in a worker process, since on some graphs it crashes, hangs or takes all memory.

    Vela has a worker of its own, so that its crash does not end the user's loaded programs.
    """
    while True:
        try:
            reply = Worker.shared("Vela").call(native.compile_graph, request)
        except WorkerCrashError as crash:
            if native.ran_out_of_time(crash.status, crash.log):
                raise TimeLimitError(
                    f"Vela did not finish within its time limit of {request.processor_seconds:g} "
                    's. Allow it more processor time with `options={"vela_time_limit": SECONDS}`, '
                    "or compile a smaller graph: fewer time steps in a call, or the model in parts."
                ) from None
            if crash.was_first_call:
                raise VelaError(f"Vela crashed (exit status {crash.status}).") from None
            # An earlier graph may have corrupted the worker's memory, so try again in a new one.
            continue
        if isinstance(reply, VelaError):
            raise reply
        return reply


def _ini(sections: Mapping[str, Mapping[str, object]]) -> str:
    return "".join(
        f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items())
        for name, keys in sections.items()
    )


def _system_ini(system: System) -> str:
    npu = system.npu
    # Vela infers the bus width from the start of this name, not from the NPU.
    name = f"Ethos_{npu.family.upper()}"
    return _ini(
        {
            "architecture": {"macs": npu.macs // npu.cores, "cores": npu.cores},
            "vela": {"system_config_name": name, "memory_mode_name": name},
            f"System_Config.{name}": system.timing,
            f"Memory_Mode.{name}": system.placement,
        }
    )


def _operations(tables: Mapping[str, list[dict[str, str]]]) -> list[Operation]:
    sources = tables["source"]
    operator_indices = {
        row["id"]: int(row["ext_key"]) for row in sources if row["ext_key"].isdigit()
    }
    commands = defaultdict(list)
    for row in tables["queue"]:
        commands[row["scheduled_id"]].append(int(row["offset"]) // 4)
    return [
        Operation(
            row["operator"],
            operator_indices.get(row["source_id"]),
            int(row["op_cycles"]),
            int(row["mac_count"]),
            row["name"],
            commands[row["id"]],
        )
        for row in tables["perf"]
    ]
