"""Zoo models with their calibration data and expected results, for the targets that quantize."""

import copy

import torch
from torch.utils import _pytree as pytree

import lowerdeck as ld
from lowerdeck.testing import assert_close
from models import zoo
from models.llama import Llama, decode_step

# Random weights make these models far noisier than trained ones.
INT8_ERRORS = {
    "ds_cnn": 0.03,
    "resnet8": 0.03,
    "wake_words": 0.15,
    "mobilenet_v2": 0.1,
    "mobilenet_v3_small": 0.1,
    "autoencoder": 0.1,
    "lstm": 0.03,
    "rnnt": 0.03,
    "baby_llama": 0.1,
    "vit_tiny": 0.1,
}


class Subject:
    """A zoo model, exported, with calibration batches, test calls and PyTorch's results."""

    def __init__(self, name):
        self.name = name
        self.model, make_inputs = zoo.load(name)
        first = make_inputs()
        size = first[0].numel()
        # The error of one small call varies tenfold, so small models are measured over 16 calls.
        self.calls = [first, *(make_inputs() for _ in range(15 * (size < 1000)))]
        # A few images hold as many samples of each activation as dozens of small inputs do.
        batches = 3 if size > 100_000 else 8 if size > 1000 else 32
        self.calibration = [make_inputs() for _ in range(batches)]
        if isinstance(self.model, Llama):
            config = self.model.config
            self.calibration = [decode_step(config, position) for position in range(batches)]
            self.calls = [decode_step(config, position) for position in range(4)]
        self.exported = torch.export.export(self.model, self.calls[0])
        self.expected = self._results_of(copy.deepcopy(self.model))

    def compile(self, target, scheme=None, io=None, **options):
        quantize = scheme and ld.Quantize(scheme, self.calibration, io=io)
        return ld.compile(self.exported, target=target, quantize=quantize, **options)

    def check(self, program, tolerance):
        assert_close(self._results_of(program.run), self.expected, tolerance)

    def _results_of(self, forward):
        """Run all the calls, and return each output stacked over them."""
        results = [pytree.tree_leaves(forward(*inputs)) for inputs in self.calls]
        return list(map(torch.stack, zip(*results, strict=True)))
