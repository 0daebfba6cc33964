"""The format `c`: a folder of C that calls Arm's driver, and portable kernels for the rest."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from lowerdeck.backend import Compilation, Fallback, Region, align
from lowerdeck.c_folder import Argument, Emitter, Library, Plan, tolerance_for
from lowerdeck.c_folder.kernels import ALL_KERNELS, Sources, quantize_by_reciprocal
from lowerdeck.ir import Graph, Node
from lowerdeck.passes import Pass
from lowerdeck_ethosu import cpu_cost
from lowerdeck_ethosu.formats.c_runner import C_FILES, FORMAT
from lowerdeck_ethosu.formats.container import CACHE_LINE_BYTES, Footprint, SteppedContainer
from lowerdeck_ethosu.options import system_of

CPU = Fallback(ALL_KERNELS, cpu_cost.fallback_cost)

# With these prefixes, a linker script that does not name the sections still places them.
_COMMANDS_SECTION, _WEIGHTS_SECTION = ".rodata.ethosu_commands", ".rodata.ethosu_weights"
_FAST_SCRATCH_SECTION = ".bss.ethosu_fast_scratch"
_RUN_ON_NPU = "ld_run_on_npu"

_DECLARATIONS = """
/* The model runs on {npu}. For its memory mode, build Arm's driver with:
 * {regions} */

/* The NPU's cache, which must lie in SRAM. Only a Dedicated_Sram mode has one. */
#define {NAME}_FAST_SCRATCH_BYTES {size}
"""
_FAST_SCRATCH = """\
/* The NPU's cache. Nothing in it outlasts a call, so models may share one: define this as its
 * address, aligned to {NAME}_ALIGNMENT. */
#ifndef {NAME}_FAST_SCRATCH
#ifdef __ELF__
__attribute__((section("{section}")))
#endif
static uint8_t fast_scratch[{NAME}_FAST_SCRATCH_BYTES] __attribute__((aligned({NAME}_ALIGNMENT)));
#define {NAME}_FAST_SCRATCH fast_scratch
#endif

"""
_CMAKE = """
# The model calls Arm's Ethos-U driver. If your project has it as a CMake target, name that here.
set(ETHOSU_DRIVER "" CACHE STRING "Arm's Ethos-U driver: a library file or a CMake target")
if(ETHOSU_DRIVER)
    target_link_libraries(${PROJECT_NAME} PUBLIC ${ETHOSU_DRIVER})
else()
    set(CAN_LINK_PROGRAMS OFF)
endif()
"""

_SOURCES = Sources()


class FolderContainer(SteppedContainer):
    cpu_rates = cpu_cost.PORTABLE_C

    @property
    def fast_scratch_bytes(self) -> int:
        return align(super().fast_scratch_bytes, CACHE_LINE_BYTES)

    def passes(self) -> Sequence[Pass[Compilation]]:
        return [self.partition_pass(), Pass("serialize", self._serialize, _source_text)]

    def footprint(self, compilation: Compilation) -> Footprint:
        stored = {data for each in self.streams for data in (each.commands, each.constants)}
        # C ends each of these arrays with one more byte.
        constants = sum(align(len(data) + 1, CACHE_LINE_BYTES) for data in stored)
        return Footprint(self._plan(compilation).arena_bytes, constants)

    def _plan(self, compilation: Compilation) -> Plan:
        return _Emitter(self, compilation).plan(compilation.module.methods["forward"])

    def _serialize(self, compilation: Compilation) -> None:
        plan = self._plan(compilation)
        compilation.kernels_of.update(plan.kernels_of)
        tolerance = tolerance_for(
            compilation.module.methods["forward"].graph, quantize_by_reciprocal
        )
        library = self._library(compilation, plan)
        artifact = FORMAT.write(compilation, plan, library, tolerance, self._details)
        kernel_calls = {
            name: count for name, count in artifact.kernel_calls.items() if name != _RUN_ON_NPU
        }
        compilation.artifact = replace(
            artifact,
            memory=replace(artifact.memory, scratch_bytes=self.fast_scratch_bytes),
            delegate_calls=len(self.regions),
            kernel_calls=kernel_calls,
            settings={"name": compilation.options["name"]},
        )

    def _library(self, compilation: Compilation, plan: Plan) -> Library:
        system, prefix = system_of(compilation), compilation.options["name"].upper()
        called = [name for name in plan.call_counts if name.startswith("ld_")]
        files = _SOURCES.headers_for(name for name in called if name != _RUN_ON_NPU)
        if _RUN_ON_NPU in called:
            files["kernels/npu.h"] = (C_FILES / "npu.h").read_text(encoding="ascii")
        preamble = "".join(f'#include "{path}"\n' for path in files) + "\n"
        if self.fast_scratch_bytes:
            preamble += _FAST_SCRATCH.format(NAME=prefix, section=_FAST_SCRATCH_SECTION)
        declarations = _DECLARATIONS.format(
            npu=system.npu.name,
            regions=" ".join(f"-D{name}={value}" for name, value in system.driver_regions.items()),
            NAME=prefix,
            size=self.fast_scratch_bytes,
        )
        return Library(preamble, files, declarations, cmake=_CMAKE)


class _Emitter(Emitter):
    """Writes one call of the driver for each region, and the kernels' calls between them."""

    def __init__(self, container: FolderContainer, compilation: Compilation) -> None:
        super().__init__(ALL_KERNELS, CACHE_LINE_BYTES)
        self._container, self._compilation = container, compilation

    def lower(self, nodes: Iterable[Node]) -> None:
        assert isinstance(nodes, Graph)
        for step in self._container.steps[nodes]:
            if isinstance(step, Region):
                self._run_on_npu(step)
            else:
                super().lower([step])

    def _run_on_npu(self, region: Region) -> None:
        stream = self._container.stream_of(region)
        offsets = ([each.offset for each in side] for side in (stream.inputs, stream.outputs))
        scratch = self.working_memory(region, stream.scratch_bytes, *offsets)
        commands = self.constant(_as_tensor(stream.commands), "commands", _COMMANDS_SECTION)
        # The driver wants a valid address even for a region that is empty.
        weights: Argument = commands
        fast_scratch: Argument = scratch
        if stream.constants:
            weights = self.constant(_as_tensor(stream.constants), "weights", _WEIGHTS_SECTION)
        if stream.fast_scratch_bytes:
            fast_scratch = f"{self._compilation.options['name'].upper()}_FAST_SCRATCH"
        self.call(
            _RUN_ON_NPU,
            *(scratch, align(stream.scratch_bytes, CACHE_LINE_BYTES)),
            *(commands, len(stream.commands), weights, len(stream.constants)),
            *(fast_scratch, align(stream.fast_scratch_bytes, CACHE_LINE_BYTES)),
        )


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _source_text(compilation: Compilation) -> str:
    assert compilation.artifact
    return compilation.artifact.files[f"{compilation.options['name']}.c"].decode()
