"""Loads the parts of a model from the hub or a folder, and never any code that comes with it."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from lowerdeck import LowerdeckError, UnsupportedError

_LISTED_WEIGHTS = 3


class Checkpoint:
    """A model's repository on the hub, or its folder."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(name)  # noqa: PTH111  (A hub name is not a path.)
        self.side_files: dict[str, bytes] = {}
        """The files of the tokenizer and the preprocessor that were loaded so far, by name."""
        if Path(self.name).is_file():
            raise LowerdeckError(
                f"{self.name} is a file. Give the folder that holds the model's config.json, or "
                "its name on the Hugging Face hub."
            )
        advice = (
            "Give a name on the Hugging Face hub, such as HuggingFaceTB/SmolLM2-135M-Instruct, or "
            "a folder that `save_pretrained` wrote."
        )
        with self._loading("configuration", advice):
            settings, _ = transformers.PreTrainedConfig.get_config_dict(self.name)
            if not settings:
                raise OSError("It has no config.json.")
        if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"{self.name} needs code from its own repository, which Lowerdeck never runs. If "
                "you trust that code, load the model yourself and give it to `lowerdeck.compile`."
            )
        if "quantization_config" in settings:
            raise UnsupportedError(
                f"{self.name} is quantized for another runtime. Give the float model that it was "
                "made from, and a scheme to --quantize."
            )
        with self._loading("configuration", advice):
            self.config: Any = transformers.AutoConfig.from_pretrained(
                self.name, trust_remote_code=False
            )

    def model(self, auto_class: Any, unused: str | None = None) -> Any:
        """Load the model in float32. Weights whose names start with `unused` may be missing."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "dynamic":
            # This kind branches on the position, and differs only beyond the longest context.
            rope["rope_type"] = "default"
        with self._loading("weights", "Check that the model's files are complete."):
            model, found = auto_class.from_pretrained(
                self.name,
                config=self.config,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
            )
        missing = sorted(
            name for name in found["missing_keys"] if not (unused and name.startswith(unused))
        )
        if missing:
            raise LowerdeckError(
                f"{self.name} lacks {len(missing)} of the weights of a {type(model).__name__}, "
                f"such as {', '.join(missing[:_LISTED_WEIGHTS])}, so those would be random. Give "
                "a checkpoint that was trained for this task."
            )
        return model.eval().requires_grad_(False)

    def tokenizer(self) -> Any:
        """Load the tokenizer, and add it to the side files."""
        advice = "Save it into the model's folder with `tokenizer.save_pretrained`."
        with self._loading("tokenizer", advice):
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False
            )
            # Without any files, `transformers` makes a tokenizer that knows hardly any token.
            names = {"tokenizer.json", *tokenizer.vocab_files_names.values()}
            if tokenizer.vocab_files_names and not any(map(self.file, sorted(names))):
                raise OSError("It has no tokenizer.json.")
        self._add_side_files(tokenizer)
        # ExecuTorch reads the files as they were published. The library rewrites tokenizer.json
        # with steps that ExecuTorch may lack, and does not save a SentencePiece vocabulary.
        for name in sorted(names):
            if name.endswith(("tokenizer.json", ".model")) and (published := self.file(name)):
                self.side_files[name] = published.read_bytes()
        return tokenizer

    def preprocessor(self, auto_class: Any) -> Any:
        """Load the preprocessor of images or audio, and add it to the side files."""
        advice = "Save its preprocessor_config.json into the model's folder with `save_pretrained`."
        with self._loading("preprocessor", advice):
            preprocessor = auto_class.from_pretrained(self.name, trust_remote_code=False)
        self._add_side_files(preprocessor)
        return preprocessor

    def file(self, name: str) -> Path | None:
        """Return the path of one of the model's files, or None if it has no such file."""
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            return Path(hf_hub_download(self.name, name))
        except EntryNotFoundError:
            return None

    def json(self, name: str) -> Any:
        """Return the contents of one of the model's JSON files, or None if it has no such file."""
        with self._loading(name, "Check that the model's files are complete."):
            return json.loads(path.read_bytes()) if (path := self.file(name)) else None

    def _add_side_files(self, part: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            part.save_pretrained(folder)
            saved = sorted(filter(Path.is_file, Path(folder).iterdir()))
            self.side_files |= {path.name: path.read_bytes() for path in saved}

    @contextmanager
    def _loading(self, part: str, advice: str) -> Iterator[None]:
        try:
            yield
        # The readers of these files raise errors of many kinds, some of them a plain `Exception`.
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise LowerdeckError(
                f"Cannot load the {part} of {self.name}.\n  {cause}\n{advice}"
            ) from error
