"""The hooks. The backend is imported on first use, so that Lowerdeck starts quickly."""

from typing import Any

from lowerdeck.hookspecs import hookimpl

LOWERDECK_INTERFACE = 1


@hookimpl
def register_targets() -> list[Any]:
    from lowerdeck_onnx.target import TARGET

    return [TARGET]


@hookimpl
def register_lowerings(target: Any) -> list[Any]:
    from lowerdeck_onnx.target import LOWERINGS

    return LOWERINGS if target.name == "onnx" else []


@hookimpl
def register_serializers() -> list[Any]:
    from lowerdeck_onnx.files import SERIALIZER

    return [SERIALIZER]


@hookimpl
def register_runners() -> list[Any]:
    from lowerdeck_onnx.files import RUNNER

    return [RUNNER]
