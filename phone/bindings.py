"""Serves the requests of `runner.cpp` through the Python bindings of an old release.

Wheels before 1.5.0 have no C++ libraries, and no way to turn the weight cache on. Their bindings
always read from a file.
"""

import functools
import importlib
import os
import sys
from typing import Any

from phone import protocol

# This must follow the import of torch by `protocol`, since the bindings link its libraries.
runtime = importlib.import_module("executorch.extension.pybindings._portable_lib")

_OK, _FAILED = 0, 1


class _Module:
    def __init__(self, program: str, weights: str) -> None:
        self._program = runtime._load_program(program)
        self._methods: dict[str, Any] = {}
        if weights:
            # Only this loader takes a .ptd file. The methods that it loads share no memory.
            module = runtime._load_for_executorch(program, weights)
            for name in module.method_names():
                self._methods[name] = functools.partial(module.run_method, name)

    def method(self, name: str) -> Any:
        if name not in self._methods:
            self._methods[name] = self._program.load_method(name)
        return self._methods[name]


def _answer(requests: protocol.Reader, modules: dict[int, _Module]) -> list[protocol.Field]:
    request, handle = requests.string(), requests.number()
    if request == "open":
        program, weights, _, _ = *(requests.string() for _ in range(3)), requests.number()
        modules[handle] = _Module(program, weights)
    elif request == "load":
        modules[handle].method(requests.string())
    elif request == "run":
        name, repeats, inputs = requests.string(), requests.number(), requests.values()
        outputs = [modules[handle].method(name)(inputs) for _ in range(repeats)][-1]
        return [*protocol.fields_of(outputs), *protocol.fields_of(inputs)]
    else:
        modules.pop(handle, None)
    return []


def main() -> None:
    # Send whatever the runtime prints to the log, so that it cannot corrupt the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests, modules = protocol.Reader(sys.stdin.buffer), dict[int, _Module]()
    while True:
        try:
            protocol.write(replies, [_OK, *_answer(requests, modules)])
        except RuntimeError as error:
            print(error, flush=True)
            protocol.write(replies, [_FAILED])
        except EOFError:
            return


if __name__ == "__main__":
    main()
