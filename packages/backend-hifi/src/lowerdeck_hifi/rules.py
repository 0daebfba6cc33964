"""Support rules that several operators share."""

import torch

from lowerdeck.backend import data_is, shapes_are_static, sizes_fit_int32
from lowerdeck.c_folder import types_exist_in_c

QUANTIZED = (torch.int8, torch.uint8, torch.int16)

floats = data_is(torch.float32)
booleans = data_is(torch.bool)
floats_or_quantized = data_is(torch.float32, *QUANTIZED)

GENERAL = [types_exist_in_c, shapes_are_static, sizes_fit_int32]
