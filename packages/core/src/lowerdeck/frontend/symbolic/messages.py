"""Words the messages with which a compiled file fails a call."""

from pathlib import PurePath

from lowerdeck.ir import Origin


def located(problem: str, origin: Origin) -> str:
    """Return a sentence about a problem, followed by the model's source line."""
    # The folder is left out, so that the file does not depend on where it was compiled.
    frame = origin.frame
    location = f"{PurePath(frame.file).name}:{frame.line}" if frame else origin.source
    code = f": {frame.code}" if frame and frame.code else ""
    return f"{problem.rstrip('.')}. At {location}{code}"
