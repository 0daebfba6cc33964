"""The system around an NPU, as a `vela.ini` describes it: its memories, and what each holds."""

import configparser
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from lowerdeck import LowerdeckError
from lowerdeck_ethosu.npus import Npu

DEFAULTS = {
    "u55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": ("Ethos_U85_SYS_DRAM_Mid", "Shared_Sram"),
}
"""Each family's default system configuration and memory mode.

Each leaves the weights in flash or DRAM, since few boards have the SRAM to hold them.
"""

_PORTS = ("Axi0", "Axi1")
_MEMORIES = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")


@dataclass(frozen=True)
class System:
    npu: Npu
    config: str
    memory_mode: str
    timing: Mapping[str, str]
    """The keys of the system configuration, inherited ones included."""
    placement: Mapping[str, str]
    """The keys of the memory mode, inherited ones included."""

    @staticmethod
    def of(
        npu: Npu, config: str | None = None, memory_mode: str | None = None, ini: Path | None = None
    ) -> "System":
        """Read a system from Arm's `vela.ini` and the user's `ini`, which takes precedence."""
        sections = _read(
            Path(str(distribution("ethos-u-vela").locate_file("ethosu/config_files/Arm/vela.ini")))
        )
        sections |= _read(ini) if ini else {}
        config = config or DEFAULTS[npu.family][0]
        memory_mode = memory_mode or DEFAULTS[npu.family][1]
        system = System(
            npu,
            config,
            memory_mode,
            _with_inherited_keys(sections, f"System_Config.{config}"),
            _with_inherited_keys(sections, f"Memory_Mode.{memory_mode}"),
        )
        system._check()
        return system

    def memory_of(self, area: str) -> str:
        """Return the kind of memory that holds an area: `const`, `arena` or `cache`."""
        return self.timing[f"{self.placement[f'{area}_mem_area'].lower()}_port"]

    @property
    def has_cache(self) -> bool:
        """Whether SRAM is only the NPU's cache, with the activations in another memory."""
        return self.memory_of("arena") != self.memory_of("cache")

    @property
    def sram_limit(self) -> int:
        return int(self.placement.get("arena_cache_size", 1 << self.npu.address_bits))

    @property
    def driver_regions(self) -> dict[str, int]:
        """The definitions with which Arm's driver reaches each area through the right port.

        The values 0 and 1 select the first port, and 2 and 3 the second.
        """
        const, arena, cache = (
            2 * _PORTS.index(self.placement[f"{area}_mem_area"])
            for area in ("const", "arena", "cache")
        )
        return {
            "NPU_QCONFIG": const,
            "NPU_REGIONCFG_0": const + 1,
            "NPU_REGIONCFG_1": arena,
            "NPU_REGIONCFG_2": cache + 1,
        }

    def _check(self) -> None:
        """Validate the configuration, since Vela's own errors name neither section nor key."""
        timing, placement = f"System_Config.{self.config}", f"Memory_Mode.{self.memory_mode}"
        for port in _PORTS:
            _require_choice(timing, self.timing, f"{port.lower()}_port", _MEMORIES)
        for area in ("const", "arena", "cache"):
            _require_choice(placement, self.placement, f"{area}_mem_area", _PORTS)
        for key, text in self.timing.items():
            if not key.endswith("_port") and not _is_number(text):
                raise LowerdeckError(f"In [{timing}], `{key}` is {text!r}. Give it a number.")
        if not (size := self.placement.get("arena_cache_size", "0")).isdecimal():
            raise LowerdeckError(
                f"In [{placement}], `arena_cache_size` is {size!r}. Give it a number of bytes."
            )
        for area, allowed in (("arena", ("Sram", "Dram")), ("cache", ("Sram",))):
            if self.memory_of(area) not in allowed:
                raise LowerdeckError(
                    f"The memory mode {self.memory_mode} puts the {area} in "
                    f"{self.memory_of(area)} on the system {self.config}, and it must be in "
                    f"{' or '.join(allowed)}. Choose another `memory_mode` or `system_config`."
                )


def _read(path: Path) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    parser.optionxform = str  # type: ignore[method-assign, assignment]
    try:
        # Bytes that are not UTF-8 can only be in comments, so replacing them is harmless.
        parser.read_string(path.read_text("utf-8-sig", errors="replace"), str(path))
    except (OSError, configparser.Error) as error:
        raise LowerdeckError(f"Cannot read {path} as a vela.ini: {error}") from error
    return {name: dict(parser[name]) for name in parser.sections()}


def _with_inherited_keys(
    sections: Mapping[str, Mapping[str, str]], name: str, descendants: tuple[str, ...] = ()
) -> dict[str, str]:
    if name in descendants:
        raise LowerdeckError(f"In the vela.ini, [{name}] inherits from itself. Remove the cycle.")
    if name not in sections:
        kind = name.partition(".")[0]
        known = [each.partition(".")[2] for each in sections if each.startswith(f"{kind}.")]
        listed = f" It has {', '.join(known)}." if known else ""
        raise LowerdeckError(
            f"Vela's configuration has no [{name}].{listed} The option `vela_ini` adds your own."
        )
    keys = dict(sections[name])
    parent = keys.pop("inherit", None)
    return (_with_inherited_keys(sections, parent, (*descendants, name)) if parent else {}) | keys


def _require_choice(
    section: str, keys: Mapping[str, str], key: str, choices: tuple[str, ...]
) -> None:
    if keys.get(key) not in choices:
        found = repr(keys[key]) if key in keys else "missing"
        raise LowerdeckError(
            f"In [{section}], `{key}` is {found}. Set it to one of {', '.join(choices)}."
        )


def _is_number(text: str) -> bool:
    try:
        return 0 <= float(text) < float("inf")
    except ValueError:
        return False
