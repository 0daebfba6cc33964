"""Installs llama.cpp, writes a model in its format, and runs the model through its library."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

_CONDA_RELEASE = "9222"
_NATIVE_VARIABLE = "LLAMA_CPP_NATIVE"
_ENVIRONMENTS = Path(__file__).parents[1] / ".nox"
_SERVER = Path(__file__).with_name("llama_cpp_server.cpp")


@dataclass(frozen=True)
class Build:
    """An installed llama.cpp."""

    name: str
    prefix: Path
    """The folder that holds `include` and `lib`."""


@dataclass(frozen=True)
class NodeTime:
    """The time of one node of llama.cpp's graph."""

    op: str
    name: str
    operand: str
    """The name of the first operand, which for a layer is its weights."""
    seconds: float


def conda_build() -> Build:
    """Return conda-forge's CPU build, which is installed on first use."""
    prefix = _ENVIRONMENTS / f"llama-cpp-conda-{_CONDA_RELEASE}"
    if not (prefix / "bin" / "llama-quantize").exists():
        if not shutil.which("micromamba"):
            raise RuntimeError("This suite installs llama.cpp with micromamba. Put it on the PATH.")
        channel = ["--override-channels", "--channel=conda-forge"]
        wanted = f"llama.cpp={_CONDA_RELEASE}=cpu*"
        _run("micromamba", "create", "--quiet", "--yes", f"--prefix={prefix}", *channel, wanted)
    return Build("conda-forge", prefix)


def native_build() -> Build | None:
    """Return the build for this processor whose prefix `LLAMA_CPP_NATIVE` names, if it is set."""
    if not (prefix := os.environ.get(_NATIVE_VARIABLE)):
        return None
    if not Path(prefix, "include", "llama.h").exists():
        raise RuntimeError(f"{_NATIVE_VARIABLE} is {prefix}, which has no include/llama.h.")
    return Build("native", Path(prefix).resolve())


def write_gguf(model: Any, path: Path) -> None:
    """Write a Llama model of `transformers` with float16 weights, and without its tokenizer."""
    config, architecture = model.config, gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        data = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, and `transformers` the halves of a head.
            data = data.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = data.half() if data.ndim > 1 else data.float()
        writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, format: str) -> Path:
    """Quantize a GGUF file with llama.cpp's own tool, to a format such as Q8_0. Return its path."""
    result = source.with_suffix(f".{format}.gguf")
    tool = conda_build().prefix / "bin" / "llama-quantize"
    subprocess.run([tool, source, result, format], capture_output=True, check=True)
    return result


def compile_server(build: Build, folder: Path) -> Path:
    """Compile `llama_cpp_server.cpp` against a build, and return the executable."""
    server, libraries = folder / f"llama-server-{build.name}", build.prefix / "lib"
    paths = [f"-isystem{build.prefix / 'include'}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    # The calls that both builds have are deprecated in the newer one.
    flags = ["-std=c++17", "-O1", "-Wno-deprecated-declarations"]
    _run("g++", *flags, *paths, _SERVER, "-o", server, "-lllama", "-lggml-base")
    return server


class Session:
    """A model with its cache, in a running server."""

    def __init__(self, process: "subprocess.Popen[bytes]", vocabulary: int) -> None:
        assert process.stdin
        assert process.stdout
        self._requests, self._replies = process.stdin, process.stdout
        self._logit_bytes = vocabulary * torch.float32.itemsize

    def feed(
        self, tokens: Sequence[int], position: int, threads: int, times_nodes: bool = False
    ) -> tuple[Tensor, list[NodeTime]]:
        """Return the logits after tokens that start at a position, and any times of the nodes."""
        numbers = (threads, int(times_nodes), position, *tokens)
        self._requests.write(" ".join(map(str, numbers)).encode() + b"\n")
        self._requests.flush()
        logits = bytearray(self._replies.read(self._logit_bytes))
        if len(logits) < self._logit_bytes:
            raise RuntimeError(f"llama.cpp failed on {len(tokens)} tokens at position {position}.")
        lines = iter(lambda: self._replies.readline().decode().strip("\n"), "")
        rows = (line.split("\t") for line in lines)
        nodes = [NodeTime(op, name, operand, float(time)) for op, name, operand, time in rows]
        return torch.frombuffer(logits, dtype=torch.float32), nodes


@contextmanager
def serve(server: Path, model: Path, context: int, vocabulary: int) -> Iterator[Session]:
    """Load a GGUF file into a server, which ends with the `with` block."""
    command = [str(server), str(model), str(context)]
    # A limit that is meant for torch would also hold for llama.cpp's BLAS.
    environment = {name: x for name, x in os.environ.items() if not name.endswith("_NUM_THREADS")}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:
        yield Session(process, vocabulary)


def _run(*command: str | Path) -> None:
    environment = os.environ | {"PYTHONPATH": ""}
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
