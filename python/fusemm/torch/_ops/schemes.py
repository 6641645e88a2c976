"""The schemes to which fusemm rounds a weight by itself, with no calibration."""

from torch import Tensor

from ..._formats.compressed_tensors import Scheme
from ..._formats.layer import E4M3
from .._tensors.quantized import Quantization
from .._tensors.slicing import LinearParams
from .quantizers import quantize_int4, quantize_tensor

SCHEMES = {
    "int4": Scheme("u4", has_zero=True, block=(1, 128), uncut_group=128),
    "fp8": Scheme(E4M3, has_zero=False, block=(1, 0), uncut_group=0, input_block=0),
    "fp8-block": Scheme(E4M3, has_zero=False, block=(128, 128), uncut_group=128, input_block=128),
}


def rounded(weight: Tensor, scheme: Scheme, bias: Tensor | None = None) -> LinearParams:
    if scheme.codes == "u4":
        return LinearParams(quantize_int4(weight, group_size=scheme.block[1], symmetric=not scheme.has_zero), bias)
    return LinearParams(quantize_tensor(weight, Quantization(block=scheme.block)), bias, scheme.input_block)
