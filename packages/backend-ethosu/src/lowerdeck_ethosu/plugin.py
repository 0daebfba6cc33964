"""The hooks. Each imports what it needs, so that loading the plugin costs nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lowerdeck.hookspecs import hookimpl

if TYPE_CHECKING:
    from lowerdeck.backend import Runner

LOWERDECK_INTERFACE = 1


@hookimpl
def register_runners() -> list[Runner]:
    from lowerdeck_ethosu.runner import RUNNER

    return [RUNNER]
