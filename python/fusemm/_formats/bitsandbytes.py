"""NF4, FP4 and LLM.int8, as bitsandbytes 0.51 writes them through transformers."""

import json
import math
from typing import NamedTuple

from .config import UNROUNDED, Keys, Section, say_coarser
from .layer import (
    BNB_FP4,
    FLOATS,
    NF4,
    CheckpointFormat,
    CodedScales,
    LayerFormat,
    Site,
    Stored,
    Tensors,
    scaled,
    signed_bytes,
)

WIDTHS = "load_in_4bit", "load_in_8bit"
"""Older versions of transformers write one of these, and no `quant_method`."""
_KEYS = Keys(
    f"quant_method {' '.join(WIDTHS)}",
    """
    _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_quant_type
    bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules
    llm_int8_threshold
    """,
)
_STATES = {"weight.quant_state.bitsandbytes__nf4": NF4, "weight.quant_state.bitsandbytes__fp4": BNB_FP4}
"""A layer's own settings, as the bytes of JSON. Its loader follows them, and not the config."""
_CODES = Stored("weight", ("uint8", "int8", *FLOATS), packed="k", fields=(1, 0), is_flat=True)
_SCALE, _SECOND_SCALE = "weight.absmax", "weight.nested_absmax"


class _State(NamedTuple):
    name: str
    shape: tuple[int, int]
    block: int
    coded_scales: CodedScales | None


def _state_of(tensors: Tensors) -> _State:
    name = next((name for name in _STATES if name in tensors), next(iter(_STATES)))
    text = bytes(tensors.read(name, ["uint8"], None).flatten().tolist())
    try:
        state = json.loads(text)
    except ValueError as error:
        raise tensors.error(name, f"is not valid JSON: {error}") from None
    coded = None
    match state:
        case {"nested_blocksize": int(size), "nested_offset": float(offset) | int(offset)} if size > 0:
            coded = CodedScales("weight.nested_quant_map", _SECOND_SCALE, size, offset)
        case _ if _SECOND_SCALE in tensors:
            raise tensors.error(name, "lacks the nested_blocksize and nested_offset of double quantization")
    match state:
        case {"shape": [int(rows), int(columns)], "blocksize": int(size)} if min(rows, columns, size) > 0:
            return _State(name, (rows, columns), size, coded)
    raise tensors.error(name, f"is {json.dumps(state)}, which gives no matrix's shape and blocksize")


class _Nibbles(CheckpointFormat):
    codes = ("weight", _SCALE, *_STATES)

    def layer(self, site: Site) -> LayerFormat:
        name, shape, size, coded = _state_of(site.tensors)
        if shape != site.shape:
            raise site.tensors.error(
                name, f"gives the shape {list(shape)}, but the config calls for {list(site.shape)}"
            )
        return LayerFormat(
            _CODES,
            Stored(_SCALE, ("uint8",) if coded else FLOATS),
            scaled(_STATES[name], (1, math.gcd(size, shape[1]))),  # No group crosses the end of a block or of a row.
            flat_block=size,
            coded_scales=coded,
            table="weight.quant_map",
            why=f"blocksize {size} in its quant_state",
        )

    def shape_of(self, site: Site) -> tuple[int, int]:
        return _state_of(site.tensors).shape


class _Bytes(CheckpointFormat):
    """LLM.int8 keeps no weights in 16 bits: the columns that it takes for outliers come from the same codes."""

    codes = "weight", "SCB"

    def layer(self, site: Site) -> LayerFormat:
        if "weight_format" in site.tensors and not site.tensors.holds_only("weight_format", 0):
            raise site.tensors.error("weight_format", "is not 0, but fusemm reads only codes that lie in rows")
        scale = Stored("SCB", axes="n", of_code=127)
        return LayerFormat(signed_bytes("weight"), scale, scaled("u8", (1, 0)), why="load_in_8bit")


def bitsandbytes(config: Section) -> CheckpointFormat:
    _KEYS.check(config)
    has_nibbles, has_bytes = (config.get(key, bool, config.get(f"_{key}", bool, False)) for key in WIDTHS)
    if has_nibbles == has_bytes:
        raise config.error(WIDTHS[0], f"exactly one of it and {WIDTHS[1]} must be true")
    if has_nibbles:
        return _Nibbles()
    say_coarser(config.describe(WIDTHS[1]), UNROUNDED)
    return _Bytes()
