"""Finds a model's task, by the library's own lists of the classes that serve each one."""

from collections.abc import Callable, Mapping
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from lowerdeck import UnsupportedError
from lowerdeck_pretrained.checkpoint import Checkpoint
from lowerdeck_pretrained.tasks.encoder_decoder import SpeechToText, TextToText
from lowerdeck_pretrained.tasks.image_classifier import ImageClassifier
from lowerdeck_pretrained.tasks.language_model import LanguageModel
from lowerdeck_pretrained.tasks.task import Request, Task
from lowerdeck_pretrained.tasks.text_encoder import SentenceEncoder, TextClassifier

TaskClass = Callable[[Checkpoint, Request], Task]

_ALL_CLASSES = frozenset(dir(transformers))
_TASKS: list[tuple[Mapping[str, Any], TaskClass]] = [
    (auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, SpeechToText),
    (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, TextToText),
    (auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, SentenceEncoder),
    (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, LanguageModel),
    (auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, ImageClassifier),
    (auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES, TextClassifier),
]
"""For each task, the names of its classes by the type of model. The first match counts."""


def find_task(checkpoint: Checkpoint) -> TaskClass:
    """Return the task of the class that a model was saved from."""
    kind = checkpoint.config.model_type
    # An old checkpoint may name a class that the library no longer has, or none.
    saved_as = {name for name in checkpoint.config.architectures or () if name in _ALL_CLASSES}
    tasks = (task for names, task in _TASKS if _is_listed(names, kind, saved_as))
    found = next(tasks, None)
    if found in (None, LanguageModel) and _embeds_text(checkpoint, saved_as):
        return SentenceEncoder
    if found:
        return found
    raise UnsupportedError(
        f"{checkpoint.name} is a {' or '.join(sorted(saved_as)) or kind}, whose task `lowerdeck "
        "pretrained` does not support. It takes causal language models, encoder-decoders for "
        "speech or text, sentence encoders, and classifiers of texts or images. Load any other "
        "model in Python, and give it to `lowerdeck.compile`."
    )


def _is_listed(names: Mapping[str, Any], kind: str, saved_as: set[str]) -> bool:
    """Return whether a list has the saved class, or if that is unknown, any class of this kind."""
    classes = names.get(kind, ())
    classes = {classes} if isinstance(classes, str) else set(classes)
    return bool(classes & saved_as if saved_as else classes)


def _embeds_text(checkpoint: Checkpoint, saved_as: set[str]) -> bool:
    """Return whether a model is a text encoder without a head, or is set up to embed sentences."""
    kind = checkpoint.config.model_type
    is_encoder = kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_headless = _is_listed(auto.MODEL_MAPPING_NAMES, kind, saved_as)
    if is_encoder and is_headless and not checkpoint.config.is_encoder_decoder:
        return True
    reads_text = is_encoder or kind in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    return reads_text and checkpoint.file("modules.json") is not None
