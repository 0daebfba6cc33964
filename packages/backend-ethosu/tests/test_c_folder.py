"""The format `c` as a library: what it links against, its sections, and its build file."""

import subprocess

import pytest
import torch
from torch import nn

import lowerdeck as ld

DRIVER = {"ethosu_invoke_v3", "ethosu_reserve_driver", "ethosu_release_driver"}


def compiled(target="ethos-u55-128", **options):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).eval()
    image = torch.rand(1, 3, 12, 12)
    quantize, options = ld.Quantize("int8", [(image,)]), {"format": "c", **options}
    return ld.compile(model, (image,), target, quantize=quantize, options=options)


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


def symbols(folder, *flags):
    """Build `wake.c` for a Cortex-M55, and return the kind and the section of each symbol."""
    core = "-mcpu=cortex-m55", "-mfloat-abi=hard", "-O2", "-Wall", "-Wextra", "-Werror"
    run("arm-none-eabi-gcc", *core, *flags, "-c", "model/wake.c", cwd=folder)
    listing = run("arm-none-eabi-nm", "--format=sysv", "wake.o", cwd=folder)
    rows = [[cell.strip() for cell in line.split("|")] for line in listing.splitlines()]
    return {row[0]: (row[2], row[-1]) for row in rows if len(row) > 1}


def test_the_model_needs_only_the_driver_and_keeps_its_data_in_named_sections(tmp_path):
    compiled("ethos-u65-256", name="wake").save(tmp_path / "model")
    found = symbols(tmp_path)
    assert {name for name, (kind, _) in found.items() if kind == "U"} - {"nearbyintf"} == DRIVER
    assert all(name.startswith("wake_") for name, (kind, _) in found.items() if kind in "TDBR")
    assert {section for kind, section in found.values() if kind in "rdb"} == {
        ".rodata.ethosu_commands",
        ".rodata.ethosu_weights",
        ".bss.ethosu_fast_scratch",
    }
    shared = symbols(tmp_path, "-DWAKE_FAST_SCRATCH=(void *)0x21000000")
    assert not any(kind in "db" for kind, _ in shared.values())


def test_cmake_builds_the_library_without_a_driver(tmp_path):
    compiled().save(tmp_path / "model")
    run("cmake", "-S", "model", "-B", "build", "-DCMAKE_C_FLAGS=-Wall -Werror", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert (tmp_path / "build" / "libmodel.a").exists()


def test_the_reports_chart_is_of_the_folders_own_plan(tmp_path):
    program = compiled()
    buffers = program._artifact.buffers
    end = max(each.offset + each.size for each in buffers)
    assert 0 <= program.report.memory.arena_bytes - end < 32
    program.save_report(tmp_path / "report.html")
    assert "the file's own memory plan" in (tmp_path / "report.html").read_text()


def test_a_name_that_the_driver_uses_is_refused():
    with pytest.raises(ld.LowerdeckError, match="use that name"):
        compiled(name="ethosu")
