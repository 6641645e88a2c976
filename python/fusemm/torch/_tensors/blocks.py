"""The blocks that share a scale, as the C++ builder takes them."""

import math
from collections.abc import Sequence

import torch

from ..._core import QuantizedValue, Value


def block_sizes(block: Sequence[int] | None, shape: Sequence[int]) -> list[int]:
    """For the last dimensions of `shape`, with 0 spelled out."""
    pairs = zip(reversed(block or ()), reversed(shape), strict=False)
    return [size or max(extent, 1) for size, extent in pairs][::-1]


def block_count(extent: int, size: int) -> int:
    """`extent` may be symbolic."""
    return (extent + size - 1) // size if size else torch.sym_min(extent, 1)


def in_blocks(
    name: str,
    parts: dict[str, Value],
    block: Sequence[int] | None,
    is_weight: bool,
    table: Sequence[float] | None = None,
    global_scale_divides: bool = False,
) -> Value | QuantizedValue:
    """`parts` go by the fields of Quantized. Without a block, it refuses shapes that were likely meant otherwise."""
    shape = parts["codes"].shape
    for part, role in ("zero", "zero point"), ("scale", "scale"), ("offset", "offset"):
        if block is not None or part not in parts or math.prod(counts := parts[part].shape) == 1:
            continue
        # A checkpoint's [groups, N] would pass for blocks of rows.
        if any(count not in (1, size) for count, size in zip(counts, shape[:-1], strict=False)):
            raise ValueError(
                f"the {role} of {name} has shape {counts}, but must have shape {shape[:-1]} and then any number of "
                f"groups, unless {name}.block is given"
            )
        # And _scaled_mm's [1, N] for groups of columns.
        if is_weight and len(counts) == len(shape) and shape[-2] > 1 and counts[-2:] == [1, shape[-2]]:
            raise ValueError(
                f"the {role} of {name} has shape {counts}; one for each row has shape {[*shape[:-1], 1]}, and one for "
                f"each column, or group of columns, needs {name}.block"
            )
    if "scale" not in parts:
        return parts["codes"]
    sizes = block_sizes(block, shape)
    return QuantizedValue(**parts, block=sizes, table=table, global_scale_divides=global_scale_divides)
