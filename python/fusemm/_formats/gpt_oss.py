"""The MXFP4 of gpt-oss, as transformers writes it. Only experts have it, in one tensor for each projection."""

from .config import SPARED_LAYERS, Keys, Section
from .layer import EXPONENTS, MXFP4, CheckpointFormat, LayerFormat, Site, Stored

_KEYS = Keys("quant_method", f"{SPARED_LAYERS} dequantize")
_BLOCK_BYTES = 16


class GptOss(CheckpointFormat):
    codes = ("blocks",)

    def __init__(self, config: Section) -> None:
        _KEYS.check(config)

    def layer(self, site: Site) -> LayerFormat:
        codes = Stored("blocks", ("uint8",), packed="k", run=_BLOCK_BYTES)
        return LayerFormat(codes, Stored("scales", EXPONENTS), MXFP4, why="quant_method mxfp4")
