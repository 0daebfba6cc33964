"""The Ethos-U NPUs: three families, each in several sizes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Npu:
    family: str
    """The family's name: `u55`, `u65` or `u85`."""
    macs: int
    """Multiply-accumulates in one cycle, over all cores."""

    @property
    def name(self) -> str:
        return f"ethos-{self.family}-{self.macs}"

    @property
    def cores(self) -> int:
        return 2 if (self.family, self.macs) == ("u65", 512) else 1

    @property
    def has_booleans(self) -> bool:
        return self.family == "u85"

    @property
    def overwrites_tables(self) -> bool:
        """Whether other operations overwrite a lookup table. The smallest NPUs reserve no memory
        for one.
        """
        return self.macs <= 64

    @property
    def address_bits(self) -> int:
        return 32 if self.family == "u55" else 40


_MAC_COUNTS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}

NPUS = {
    npu.name: npu
    for npu in (Npu(family, macs) for family, counts in _MAC_COUNTS.items() for macs in counts)
}
