"""Models built on an LSTM."""

import torch
from torch import Tensor, nn

from models.inputs import ModelAndInputs, floats, random_tokens


class Transducer(nn.Module):
    """One RNN-T step: the predictor's LSTM and the joiner, with the state as inputs and outputs."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(vocabulary, width), nn.LayerNorm(width)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)
        self.project, self.join = nn.Linear(width, width), nn.Linear(width, vocabulary)

    def forward(
        self, token: Tensor, encoded: Tensor, h: Tensor, c: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        predicted, (h, c) = self.lstm(self.norm(self.embed(token)), (h, c))
        return self.join(torch.tanh(encoded + self.project(predicted))).log_softmax(-1), h, c


class Tagger(nn.Module):
    """Labels each frame of a sequence."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(40, 128, 2, batch_first=True), nn.Linear(128, 12)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.head(self.lstm(x)[0])
        return scores


def rnnt() -> ModelAndInputs:
    frame_and_state = floats((1, 1, 256), (2, 1, 256), (2, 1, 256))
    return Transducer(512, 256), lambda: (random_tokens(512, 1), *frame_and_state())


def lstm() -> ModelAndInputs:
    return Tagger(), floats((1, 32, 40))
