"""The C that a backend adds to a folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Library:
    """The C that defines the functions which a plan calls: kernels, or a wrapper around a driver.

    Each text is ASCII, and is inserted as it is. Definitions should be `static`, so that two models
    can share a firmware.
    """

    preamble: str
    """The includes and definitions that `NAME.c` has ahead of the constants."""
    files: Mapping[str, str] = field(default_factory=dict)
    """The headers that the preamble includes, by their path in the folder."""
    declarations: str = ""
    """Additions to `NAME.h`, for the firmware to use."""
    setup: str = ""
    """Statements that `NAME_init` runs first."""
    cmake: str = ""
    """Additions to `CMakeLists.txt`, where the model's library is `${PROJECT_NAME}`.

    They may turn `CAN_LINK_PROGRAMS` off, if the self-test lacks a library that it needs.
    """
