"""Conventions of the C functions that the lowerings call: nnlib's and our own."""

import torch

ALIGNMENT = 16
"""The alignment in bytes of every tensor, constant and the scratch. It suits both cores."""

NULL = "NULL"

TYPE_CODES = {
    torch.float32: "f32",
    torch.bool: "i8",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
"""The suffix that names the element type in our own kernels, as in `ld_sum_f32`."""


def is_in_nnlib(function: str) -> bool:
    return function.startswith("xa_nn_")
