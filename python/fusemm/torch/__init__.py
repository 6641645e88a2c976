"""fusemm's operators for PyTorch. They run eagerly, under `torch.compile` and in CUDA graphs, for inference only."""

from typing import TYPE_CHECKING

from . import _dynamo, _models
from ._models import from_pretrained
from ._models.layers import QuantizedLinear
from ._models.parallel import ColumnParallelLinear, RowParallelLinear, parallelize
from ._models.schemes.quantizer import quantize
from ._ops.attention import decode_attention
from ._ops.decoder import Cache, Norm, Projection, Qkv, Rope, feed_forward, project_argmax, project_qkv
from ._ops.experts import expert_layer, routed_expert_layer
from ._ops.matmul import batch_matmul, grouped_linear, linear
from ._ops.packing import pack
from ._ops.quantizers import quantize_int4, quantize_tensor, rms_norm
from ._ops.routing import Router, choose_experts
from ._quantized import Quantized
from ._tensors.packed import PackedWeight
from ._tensors.quantized import Quantization
from ._tensors.tables import E2M1, NF4
from ._warm_up import warm_up

if TYPE_CHECKING:
    from ._models.loading.config import FusemmConfig as FusemmConfig
else:

    def __getattr__(name: str) -> object:
        """`FusemmConfig` derives from a class of transformers, which the rest does without."""
        if name != "FusemmConfig":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _models.config_class()


__all__ = [
    "E2M1",
    "NF4",
    "Cache",
    "ColumnParallelLinear",
    "Norm",
    "PackedWeight",
    "Projection",
    "Qkv",
    "Quantization",
    "Quantized",
    "QuantizedLinear",
    "Rope",
    "Router",
    "RowParallelLinear",
    "batch_matmul",
    "choose_experts",
    "decode_attention",
    "expert_layer",
    "feed_forward",
    "from_pretrained",
    "grouped_linear",
    "linear",
    "pack",
    "parallelize",
    "project_argmax",
    "project_qkv",
    "quantize",
    "quantize_int4",
    "quantize_tensor",
    "rms_norm",
    "routed_expert_layer",
    "warm_up",
]

_dynamo.register()
