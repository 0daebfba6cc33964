"""Finds a model's task, by the library's own lists of the classes that serve each one."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers.models.auto import modeling_auto as auto

from lowerdeck import UnsupportedError
from lowerdeck_pretrained.checkpoint import Checkpoint
from lowerdeck_pretrained.tasks.encoder_decoder import SpeechToText, TextToText
from lowerdeck_pretrained.tasks.image_classifier import ImageClassifier
from lowerdeck_pretrained.tasks.language_model import LanguageModel
from lowerdeck_pretrained.tasks.task import Request, Task
from lowerdeck_pretrained.tasks.text_encoder import SentenceEncoder, TextClassifier

TaskClass = Callable[[Checkpoint, Request], Task]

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
    config = checkpoint.config
    kind, saved_as = config.model_type, set(config.architectures or ())
    for names, task in _TASKS:
        classes = names.get(kind, ())
        classes = {classes} if isinstance(classes, str) else set(classes)
        if classes & saved_as or (classes and not saved_as):
            is_embedder = task is LanguageModel and checkpoint.file("modules.json")
            return SentenceEncoder if is_embedder else task
    is_headless = auto.MODEL_MAPPING_NAMES.get(kind) in saved_as or (
        auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES.get(kind) in saved_as
    )
    is_text_encoder = (
        kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder
    )
    reads_text = is_text_encoder or kind in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if is_headless and (is_text_encoder or (reads_text and checkpoint.file("modules.json"))):
        return SentenceEncoder
    raise UnsupportedError(
        f"{checkpoint.name} is a {' or '.join(sorted(saved_as)) or kind}, whose task `lowerdeck "
        "pretrained` does not support. It takes causal language models, encoder-decoders for "
        "speech or text, sentence encoders, and classifiers of texts or images. Load any other "
        "model in Python, and give it to `lowerdeck.compile`."
    )
