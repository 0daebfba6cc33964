"""System configurations and memory modes, Arm's and a user's own."""

import pytest

import lowerdeck as ld
from lowerdeck_ethosu.npus import NPUS
from lowerdeck_ethosu.system import System

U55 = NPUS["ethos-u55-128"]
BOARD = """\
; Carte d'évaluation
[System_Config.Board]
inherit=System_Config.Ethos_U55_Deep_Embedded
OffChipFlash_clock_scale = 0.5  ; faster than Arm's

[Memory_Mode.Small]
inherit=Memory_Mode.Shared_Sram
arena_cache_size=65536
"""


def board(folder, text=BOARD, encoding="utf-8"):
    (folder / "board.ini").write_bytes(text.encode(encoding))
    return System.of(U55, "Board", "Small", folder / "board.ini")


def test_only_a_dedicated_sram_is_a_cache():
    assert [name for name, npu in NPUS.items() if System.of(npu).has_cache] == [
        "ethos-u65-256",
        "ethos-u65-512",
    ]


def test_own_sections_inherit_from_arms(tmp_path):
    system = board(tmp_path)
    assert system.timing["OffChipFlash_clock_scale"] == "0.5"
    assert (system.memory_of("const"), system.sram_limit) == ("OffChipFlash", 65536)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_file_as_windows_saves_it(tmp_path, encoding):
    assert board(tmp_path, BOARD.replace("\n", "\r\n"), encoding) == board(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Config.Board", "Config.Other", r"no \[System_Config.Board\]. It has .*Other"),
        ("Ethos_U55_Deep_Embedded", "Board", "inherits from itself"),
        ("0.5", "fast", "`OffChipFlash_clock_scale` is 'fast'"),
        ("65536", "64k", "`arena_cache_size` is '64k'"),
        ("inherit=Memory_Mode.Shared_Sram", "", "`const_mem_area` is missing"),
        ("Shared_Sram", "Dedicated_Sram", "puts the arena in OffChipFlash"),
        ("[System_Config.Board]", "", "Cannot read .*board.ini"),
    ],
)
def test_faulty_file_is_explained(tmp_path, old, new, message):
    with pytest.raises(ld.LowerdeckError, match=message):
        board(tmp_path, BOARD.replace(old, new))
