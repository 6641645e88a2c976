"""The form of a quantized layer in a `state_dict`, and in a folder where compressed-tensors will not do."""

from collections.abc import Collection

from . import cache
from .config import Keys, Section
from .layer import (
    BNB_FP4,
    E2M1,
    E4M3,
    EXPONENTS,
    INT8,
    MXFP4,
    NF4,
    NVFP4,
    CheckpointFormat,
    LayerFormat,
    Site,
    Stored,
    nibbles,
    scaled,
    signed_bytes,
)

VERSION = 1
CONFIG = {"format": "fusemm", "version": VERSION}
"""It has no `quant_method`, so transformers raises. An unknown one would only make it warn, and give random layers."""
OPTIONAL = ("zero", "order", "bias", "input_scale", "global_scale")
NAMES = ("format", "codes", "scale", *OPTIONAL)
_NO_INPUT_BLOCK = -1
_FLAGS = ("zero", "order", "bias", "input_scale", "int8 input", E2M1, "global_scale", "divides", NF4, BNB_FP4)
"""In the order of their bits in `format`. A release refuses a bit that it does not know."""
_TABLES = E2M1, NF4, BNB_FP4
_CODES = {
    "u4": nibbles("codes"),
    "u8": signed_bytes("codes"),
    E4M3: Stored("codes", ("float8_e4m3fn",)),
    **dict.fromkeys(_TABLES, nibbles("codes")),
}
_FP4 = {(1, 32): (Stored("scale", EXPONENTS), MXFP4), (1, 16): (Stored("scale", ("float8_e4m3fn",)), NVFP4)}
"""By their blocks."""


def layer_format(
    codes: str, block: tuple[int, int], input_block: int | None, input_codes: str, has: Collection[str]
) -> LayerFormat:
    """`has` names the optional tensors, and holds "divides" if the global scale does."""
    flags = {*has, *["int8 input"] * (input_codes == INT8), codes}
    present = sum(1 << bit for bit, name in enumerate(_FLAGS) if name in flags)
    zero_type = ("u8" if codes == "u8" else "u4") if "zero" in has else None
    scale, weight = _FP4[block] if codes == E2M1 else (Stored("scale"), scaled(codes, block, zero=zero_type))
    zero = signed_bytes("zero") if codes == "u8" else Stored("zero", ("uint8",))
    return LayerFormat(
        _CODES[codes],
        scale,
        weight,
        zero if "zero" in has else None,
        order=Stored("order", ("int32",), "k") if "order" in has else None,
        global_scale=Stored("global_scale", axes="n", is_inverse="divides" in has) if "global_scale" in has else None,
        has_bias="bias" in has,
        input_block=input_block,
        input_scale=Stored("input_scale", axes="") if "input_scale" in has else None,
        input_codes=input_codes,
        constants={"format": [VERSION, *block, _NO_INPUT_BLOCK if input_block is None else input_block, present]},
        is_verbatim=True,
    )


def _flags_in(present: int) -> list[str]:
    return [name for bit, name in enumerate(_FLAGS) if present >> bit & 1]


def _is_possible(block: tuple[int, int], present: int) -> bool:
    flags = _flags_in(present)
    if not 0 <= present < 1 << len(_FLAGS) or ("divides" in flags and "global_scale" not in flags):
        return False
    if sum(name in flags for name in (*_TABLES, "zero")) > 1:
        return False
    if E2M1 in flags:
        return block in _FP4
    return block[0] > 0 and block[1] >= 0 and "global_scale" not in flags


class Saved(CheckpointFormat):
    """Experts are one layer for each projection, whose tensors start with a dimension of experts."""

    codes = "codes", "format"
    keeps_dtypes = True

    def __init__(self, config: Section) -> None:
        config.choice("version", [VERSION])
        Keys(f"quant_method format version {cache.KEY}").check(config)
        self.cache = cache.scheme_of(config)

    @staticmethod
    def layer(site: Site) -> LayerFormat:
        tensors = site.tensors
        match tensors.read("format", ["int64"], None).tolist():
            case [version, *_] if version != VERSION:
                raise tensors.error("format", f"has the version {version}, but this fusemm reads version {VERSION}")
            case [_, int(height), int(width), int(input_block), int(present)] if (
                _is_possible((height, width), present) and input_block >= _NO_INPUT_BLOCK
            ):
                has = _flags_in(present)
            case other:
                fields = "version, block rows, block columns, input block, optional tensors"
                raise tensors.error("format", f"is {other}, which is not [{fields}]")
        for name in OPTIONAL:  # Without its zero points or its order a layer would still load, and be wrong.
            if (name in tensors) != (name in has):
                raise tensors.error(name, "is missing" if name in has else "is not among those that `format` lists")
            if name in has and len(site.shape) > 2 and name == "input_scale":
                raise tensors.error(name, "belongs to experts, which take none")
        codes = next((name for name, part in _CODES.items() if tensors.dtype_of("codes") in part.dtypes), E4M3)
        inputs = None if input_block == _NO_INPUT_BLOCK else input_block, INT8 if "int8 input" in has else E4M3
        return layer_format(next((name for name in _TABLES if name in has), codes), (height, width), *inputs, has)
