"""The list of suites, and what each of them contributes to docs/benchmarks.md."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import (
    any_length,
    arm,
    avx2,
    coverage,
    encoder_decoders,
    encoders,
    ethosu,
    ethosu_tflite,
    hifi,
    litert,
    llama_cpp,
    long_graphs,
    memory,
    nodes,
    quantized,
    rivals,
    scaling,
    self_check,
    tosa,
    trained,
    xnnpack,
)
from benchmarks.suite import Measure
from models.zoo import ZOO

_TINY_CNNS = ("ds_cnn", "resnet8", "wake_words")


@dataclass(frozen=True)
class Suite:
    measure: Measure
    page_models: Sequence[str] = ()
    """The zoo models that the page shows. It is empty if the suite has models of its own."""
    measure_for_page: Measure | None = None
    """A shorter measurement for the page, if the whole one takes too long."""


# `./dev figures` goes in this order, so the most important suites come first. To keep its run
# short, the page leaves out some of the models that ExecuTorch takes longest to compile.
SUITES = {
    "xnnpack": Suite(xnnpack.run, tuple(ZOO)),
    "quantized": Suite(quantized.run, (*_TINY_CNNS, "resnet18", "mobilenet_v2", "minilm")),
    "arm": Suite(arm.run, arm.PAGE_MODELS, arm.run_for_page),
    "arm-published": Suite(arm.run_published),
    "ethosu": Suite(ethosu.run, (*_TINY_CNNS, "autoencoder", "mobilenet_v2")),
    "ethosu-tflite": Suite(ethosu_tflite.run),
    "ethosu-unets": Suite(ethosu.run_unets),
    "rivals": Suite(rivals.run, [name for name in ZOO if name != "llama_50m"]),
    "nodes": Suite(nodes.run, nodes.MODELS, functools.partial(nodes.run, lists_layers=False)),
    "published": Suite(rivals.run_published),
    "avx2": Suite(avx2.run, avx2.PAGE_MODELS),
    "litert": Suite(litert.run, litert.MODELS),
    "llama-cpp": Suite(
        llama_cpp.run, measure_for_page=functools.partial(llama_cpp.run, times_capacity=False)
    ),
    "hifi": Suite(hifi.run, (*_TINY_CNNS, "autoencoder", "rnnt")),
    "tosa": Suite(tosa.run, (*_TINY_CNNS, "autoencoder")),
    "encoders": Suite(encoders.run),
    "digits": Suite(trained.digits),
    "language-model": Suite(trained.language_model),
    "encoder-decoders": Suite(encoder_decoders.run),
    "check": Suite(self_check.run, (*_TINY_CNNS, "mobilenet_v2", "rnnt", "minilm")),
    "memory": Suite(memory.run, memory.MODELS),
    "any-length": Suite(any_length.run),
    "scaling": Suite(scaling.run),
    "long-graphs": Suite(
        long_graphs.run, measure_for_page=functools.partial(long_graphs.run, lengths=(50, 150))
    ),
    "coverage": Suite(coverage.run),
}
