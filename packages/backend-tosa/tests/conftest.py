"""Fixtures that compile for TOSA, run the file on the reference model, and look inside it."""

from pathlib import Path

import pytest
import torch

from lowerdeck import testing
from lowerdeck_tosa import reader


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def file_of(tmp_path_factory):
    """Return a function that gives the bytes of a program's saved file."""
    path = tmp_path_factory.mktemp("saved") / "model.tosa"

    def save(program):
        program.save(path)
        return path.read_bytes()

    return save


@pytest.fixture(scope="session")
def vela():
    """Return a function that compiles a TOSA file for an Ethos-U, and raises if Vela refuses it."""
    import ethosu.regor

    settings = Path(ethosu.regor.__file__).parent / "config_files/Arm/vela.ini"
    systems = {
        "U55": (128, "Ethos_U55_High_End_Embedded", "Shared_Sram"),
        "U85": (256, "Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
    }

    def compile_for(npu, data):
        macs, system, memory = systems[npu]
        text = (
            f"[architecture]\nmacs={macs}\ncores=1\n[vela]\nsystem_config_name={system}\n"
            f"memory_mode_name={memory}\n{settings.read_text()}"
        )
        options = "[compiler]\noutput_format=Raw\n"
        return ethosu.regor.compile(f"Ethos{npu}", data, "TOSA", text, options=options)

    return compile_for


@pytest.fixture(scope="session")
def check_integers(file_of, vela):
    """Return a quantized `check`, which also asserts no floats and that Vela takes the file."""

    def compare(model, *inputs, quantize="int8", npus=("U55", "U85"), **options):
        data = file_of(testing.check(model, *inputs, target="tosa", quantize=quantize, **options))
        contents = reader.read(data)
        assert contents.types <= {"bool", "int8", "int16", "int32", "int48"}
        for npu in npus:
            vela(npu, data)
        return contents.operators

    return compare


@pytest.fixture(scope="session")
def check(file_of):
    """Return a `testing.check` for TOSA that gives the counts of the file's TOSA operators."""

    def compare(model, *inputs, **options):
        program = testing.check(model, *inputs, target="tosa", **options)
        return reader.read(file_of(program)).operators

    return compare
