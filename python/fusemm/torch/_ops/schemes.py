"""The schemes to which fusemm rounds a weight by itself, with no calibration."""

from dataclasses import replace

import torch
from torch import Tensor

from ..._formats.compressed_tensors import Scheme
from ..._formats.layer import E2M1, E4M3
from .._tensors.checks import expect_choice
from .._tensors.quantized import Quantization, Quantized
from .._tensors.slicing import LinearParams
from . import search
from .quantizers import quantize_tensor

SCHEMES = {
    "int4": Scheme("u4", has_zero=True, block=(1, 128), uncut_group=128),
    "fp8": Scheme(E4M3, has_zero=False, block=(1, 0), uncut_group=0, input_block=0),
    "fp8-block": Scheme(E4M3, has_zero=False, block=(128, 128), uncut_group=128, input_block=128),
    "fp8-weights": Scheme(E4M3, has_zero=False, block=(1, 0), uncut_group=0),
    "int8": Scheme("u8", has_zero=False, block=(1, 0), uncut_group=0),
    "mxfp4": Scheme(E2M1, has_zero=False, block=(1, 32), uncut_group=32),
    "nvfp4": Scheme(E2M1, has_zero=False, block=(1, 16), uncut_group=16),
}
_ANY_GROUP = "int4", "fp8-weights", "int8"


def scheme_named(name: str, group_size: int | None = None) -> Scheme:
    expect_choice("scheme", name, SCHEMES)
    scheme = SCHEMES[name]
    if group_size is None:
        return scheme
    if type(group_size) is not int:
        raise TypeError(f"group_size must be an integer, not {type(group_size).__name__}")
    if not 0 <= group_size < 2**31 or group_size == 1:
        raise ValueError(f"group_size is {group_size}, but must be two or more columns, or 0 for whole rows")
    if name not in _ANY_GROUP and group_size != scheme.block[1]:
        raise ValueError(
            f"group_size is {group_size}, but {name!r} always has {scheme.block[1]}; only {', '.join(_ANY_GROUP)} "
            "take any"
        )
    return replace(scheme, block=(scheme.block[0], group_size), uncut_group=group_size)


def has_global_scale(scheme: Scheme) -> bool:
    return scheme == SCHEMES["nvfp4"]


def _weight(weight: Tensor, scheme: Scheme, largest: Tensor | None) -> Quantized:
    if has_global_scale(scheme):
        return search.to_nvfp4(weight, search.largest_of(weight) if largest is None else largest)
    if scheme.codes == E2M1:
        return search.to_mxfp4(weight)
    if scheme.codes == "u4":
        return search.to_int4(weight, scheme.block[1])
    dtype = torch.float8_e4m3fn if scheme.codes == E4M3 else torch.int8
    return quantize_tensor(weight, Quantization(dtype, block=scheme.block))


def rounded(weight: Tensor, scheme: Scheme, bias: Tensor | None = None, largest: Tensor | None = None) -> LinearParams:
    """A global scale is made for magnitudes up to `largest`, by default each matrix's own."""
    return LinearParams(_weight(weight, scheme, largest), bias, scheme.input_block)
