"""A toy backend writes, builds and runs a folder through the public interface alone.

Its device is an NPU, and it has no kernels. Each operator is a command in a linker section of its
own, which a driver runs. On the host, a simulator in Python takes the driver's place.
"""

import ctypes
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck import plugins, testing
from lowerdeck.backend import Runner, Serializer, Target, lowering, shapes_are_static
from lowerdeck.c_folder import (
    SCRATCH,
    Emitter,
    FolderFormat,
    Library,
    Scratch,
    Tolerance,
    name_option,
    types_exist_in_c,
)
from lowerdeck.hookspecs import hookimpl
from lowerdeck.ir import ops
from lowerdeck.passes import Pass

OPCODES = {ops.add: 0, ops.mul: 1}

NPU_HEADER = """
#define NPU_PARAMETERS const int *command, const float *a, const float *b, float *y, float *scratch
#ifdef NPU_USE_DRIVER
int npu_invoke(NPU_PARAMETERS);
#else
int (*npu_invoke)(NPU_PARAMETERS);
#endif
"""

LIBRARY = Library(
    preamble='#include "npu/npu.h"\n',
    files={"npu/npu.h": NPU_HEADER},
    declarations="#define NPU_REVISION 3\n",
    cmake="""
target_compile_definitions(${PROJECT_NAME} PUBLIC NPU_USE_DRIVER)
target_sources(${PROJECT_NAME} PRIVATE ${NPU_DRIVER})
""",
)

DRIVER = """
#include <stdint.h>
#include <string.h>

/* The linker defines these two around a section. */
extern const int __start_npu_commands[], __stop_npu_commands[];

int npu_invoke(const int *command, const float *a, const float *b, float *y, float *scratch)
{
    if (command < __start_npu_commands || command >= __stop_npu_commands) return 1;
    if (((uintptr_t)command | (uintptr_t)a | (uintptr_t)b | (uintptr_t)scratch) % 32) return 1;
    for (int i = 0; i < command[1]; i++) scratch[i] = command[0] ? a[i] * b[i] : a[i] + b[i];
    memcpy(y, scratch, command[1] * sizeof *y);
    return 0;
}
"""


def connect_simulator(library):
    """Point the folder's `npu_invoke` at a Python function, which fails on a NaN."""
    floats = ctypes.POINTER(ctypes.c_float)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int), *[floats] * 4)
    def simulate(command, *pointers):
        a, b, y, _ = (np.ctypeslib.as_array(each, (command[1],)) for each in pointers)
        y[:] = a * b if command[0] else a + b
        return int(np.isnan(y).any())

    hook = ctypes.c_void_p.in_dll(library, "npu_invoke")
    hook.value = ctypes.cast(simulate, ctypes.c_void_p).value
    return simulate


FORMAT = FolderFormat("toy-npu", on_load=connect_simulator)


@lowering(*OPCODES)
def arithmetic(out, node):
    type = node.output.type
    words = torch.tensor([OPCODES[node.op], type.max_elements], dtype=torch.int32)
    command = out.constant(words, "command", section="npu_commands")
    operands, result = map(out.at, node.inputs), out.result(node, over=node.inputs)
    out.call("npu_invoke", command, *operands, result, SCRATCH, scratch=Scratch(type.max_bytes))


def serialize(compilation):
    plan = Emitter(compilation.lowerings, alignment=32).plan(compilation.module.methods["forward"])
    tolerance = Tolerance(0, "The NPU rounds each sum and product as IEEE 754 says.")
    compilation.artifact = FORMAT.write(compilation, plan, LIBRARY, tolerance, {"revision": 3})


class ToyPlugin:
    @hookimpl
    def register_targets(self):
        rules = [types_exist_in_c, shapes_are_static]
        return [Target("toy", "A toy NPU.", "toy", "toy", rules, options=[name_option("npu")])]

    @hookimpl
    def register_lowerings(self, target):
        return [arithmetic] if target.name == "toy" else []

    @hookimpl
    def register_serializers(self):
        passes = [Pass("serialize", serialize)]
        return [Serializer("toy", ".toy", passes.copy, FORMAT.describe, writes_folders=True)]

    @hookimpl
    def register_runners(self):
        return [Runner("toy", FORMAT.open, FORMAT.accepts)]


@pytest.fixture(autouse=True)
def _toy_plugin():
    name = plugins.manager().register(ToyPlugin())
    yield
    plugins.manager().unregister(name=name)


class Smoother(nn.Module):
    """A model with a weight and a state, both too large to be written as lists of numbers."""

    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.linspace(0, 1, 99))
        self.register_buffer("level", torch.full((99,), 2.0))

    def forward(self, x):
        self.level.copy_(self.level * self.decay + x)
        return self.level * x


def compiled(name="smoother"):
    return ld.compile(Smoother().eval(), (torch.rand(99),), "toy", options={"name": name})


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


def test_the_saved_folder_runs_on_the_simulator_and_resets_its_state():
    first, second = torch.rand(2, 99)
    program = testing.check(Smoother(), first, target="toy", then=[(second,)], tolerance=0)
    assert program.report.kernel_calls["npu_invoke"] == 3
    program.reset()
    assert torch.equal(program.run(first), Smoother()(first))


def test_a_failure_of_the_driver_names_the_layer():
    with pytest.raises(ld.LowerdeckError, match=r"stopped at call 2, npu_invoke for .*add"):
        compiled().run(torch.full((99,), torch.nan))


@pytest.mark.parametrize(
    ("driver", "verdict"),
    [(DRIVER, "passed with status 0"), (DRIVER.replace("] + b", "] - b"), "failed with status -2")],
    ids=["right driver", "wrong driver"],
)
def test_cmake_builds_a_self_test_that_judges_the_driver(tmp_path, driver, verdict):
    compiled().save(tmp_path / "model")
    (tmp_path / "driver.c").write_text(driver)
    settings = f"-DNPU_DRIVER={tmp_path / 'driver.c'}", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"
    run("cmake", "-S", "model", "-B", "build", *settings, cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    done = subprocess.run([tmp_path / "build/smoother_self_test"], capture_output=True, text=True)
    assert verdict in done.stdout


def test_the_model_needs_no_runtime_no_heap_and_no_memory_but_its_arena(tmp_path):
    compiled().save(tmp_path / "model")
    flags = "-std=c99", "-O2", "-fno-pic", "-fno-stack-protector", "-DNPU_USE_DRIVER"
    run("cc", *flags, "-c", "model/smoother.c", cwd=tmp_path)
    listing = run("nm", "-P", "smoother.o", cwd=tmp_path)
    symbols = [line.split()[:2] for line in listing.splitlines()]
    assert {name for name, kind in symbols if kind == "U"} - {"memcpy", "memmove"} == {"npu_invoke"}
    assert {kind.upper() for _, kind in symbols} == {"U", "T", "R"}


def test_the_header_has_the_backends_alignment_and_declarations(tmp_path):
    compiled().save(tmp_path / "model")
    macros = run("cc", "-E", "-dM", "model/smoother.h", cwd=tmp_path).splitlines()
    assert "#define SMOOTHER_ALIGNMENT 32" in macros
    assert "#define SMOOTHER_SCRATCH_BYTES 416" in macros
    assert "#define NPU_REVISION 3" in macros


def test_a_format_describes_only_its_own_folders(tmp_path):
    compiled().save(tmp_path / "model")
    description = FORMAT.describe(tmp_path / "model")
    assert (description.details["name"], description.details["revision"]) == ("smoother", 3)
    assert [port.name for port in description.inputs] == ["x"]
    assert FolderFormat("other").describe(tmp_path / "model") is None
    assert FORMAT.describe(tmp_path) is None


@pytest.mark.parametrize("text", ["", "[]", '{"format": "toy-npu", "version": 9}'])
def test_a_damaged_manifest_is_named(tmp_path, text):
    (tmp_path / "lowerdeck.json").write_text(text)
    with pytest.raises(ld.LowerdeckError, match=r"lowerdeck\.json is not readable"):
        FORMAT.describe(tmp_path)


@pytest.mark.parametrize("name", ["NPU", "stdio"])
def test_names_that_the_backend_or_the_c_library_uses_are_refused(name):
    with pytest.raises(ld.LowerdeckError, match="use that name"):
        compiled(name)


def test_a_source_that_does_not_build_shows_the_compilers_message(tmp_path):
    compiled().save(tmp_path / "model")
    (tmp_path / "model/smoother.c").write_bytes(b"#error damaged \xff\n")
    with pytest.raises(ld.LowerdeckError, match=r"does not build(.|\n)*#error damaged"):
        FORMAT.open(tmp_path / "model")


def test_only_running_needs_a_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    program = compiled()
    with pytest.raises(ld.LowerdeckError, match="needs a C compiler, and `no-such-compiler`"):
        program.verify()
