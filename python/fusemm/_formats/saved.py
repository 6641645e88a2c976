"""The form of a quantized layer in a `state_dict`, and in a folder where compressed-tensors will not do."""

from collections.abc import Collection

from .config import Keys, Section
from .layer import E4M3, INT8, CheckpointFormat, LayerFormat, Site, Stored, scaled, signed_bytes

VERSION = 1
CONFIG = {"format": "fusemm", "version": VERSION}
"""It has no `quant_method`, so transformers raises. An unknown one would only make it warn, and give random layers."""
OPTIONAL = ("zero", "order", "bias", "input_scale")
"""In the order of their bits in `format`."""
NAMES = ("format", "codes", "scale", *OPTIONAL)
_NO_INPUT_BLOCK = -1
_INT8_INPUT = 1 << len(OPTIONAL)
"""The next bit."""
_CODES = {
    "u4": Stored("codes", ("uint8",), packed="k"),
    "u8": signed_bytes("codes"),
    E4M3: Stored("codes", ("float8_e4m3fn",)),
}


def layer_format(
    codes: str, block: tuple[int, int], input_block: int | None, input_codes: str, has: Collection[str]
) -> LayerFormat:
    """`has` names the optional tensors."""
    present = sum(1 << bit for bit, name in enumerate(OPTIONAL) if name in has) | _INT8_INPUT * (input_codes == INT8)
    zero = signed_bytes("zero") if codes == "u8" else Stored("zero", ("uint8",))
    return LayerFormat(
        _CODES[codes],
        Stored("scale"),
        scaled(codes, block, zero=("u8" if codes == "u8" else "u4") if "zero" in has else None),
        zero if "zero" in has else None,
        order=Stored("order", ("int32",), "k") if "order" in has else None,
        has_bias="bias" in has,
        input_block=input_block,
        input_scale=Stored("input_scale", axes="") if "input_scale" in has else None,
        input_codes=input_codes,
        constants={"format": [VERSION, *block, _NO_INPUT_BLOCK if input_block is None else input_block, present]},
        is_verbatim=True,
    )


class Saved(CheckpointFormat):
    """Experts are one layer for each projection, whose tensors start with a dimension of experts."""

    codes = "codes", "format"
    keeps_dtypes = True

    def __init__(self, config: Section) -> None:
        config.choice("version", [VERSION])
        Keys("quant_method format version").check(config)

    @staticmethod
    def layer(site: Site) -> LayerFormat:
        tensors = site.tensors
        match tensors.read("format", ["int64"], None).tolist():
            case [version, *_] if version != VERSION:
                raise tensors.error("format", f"has the version {version}, but this fusemm reads version {VERSION}")
            case [_, int(height), int(width), int(input_block), int(present)] if (
                height > 0 and width >= 0 and input_block >= _NO_INPUT_BLOCK and 0 <= present < 2 * _INT8_INPUT
            ):
                has = [name for bit, name in enumerate(OPTIONAL) if present >> bit & 1]
            case other:
                fields = "version, block rows, block columns, input block, optional tensors"
                raise tensors.error("format", f"is {other}, which is not [{fields}]")
        for name in OPTIONAL:  # Without its zero points or its order a layer would still load, and be wrong.
            if (name in tensors) != (name in has):
                raise tensors.error(name, "is missing" if name in has else "is not among those that `format` lists")
            if name in has and len(site.shape) > 2 and name in ("bias", "input_scale"):
                raise tensors.error(name, "belongs to experts, which take none")
        codes = next((name for name, part in _CODES.items() if tensors.dtype_of("codes") in part.dtypes), E4M3)
        inputs = None if input_block == _NO_INPUT_BLOCK else input_block, INT8 if present & _INT8_INPUT else E4M3
        return layer_format(codes, (height, width), *inputs, has)
