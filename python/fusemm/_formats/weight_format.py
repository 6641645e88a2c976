"""How a weight is quantized, with no sizes and no tensors. src/plan/weight_format.h is the compiler's side of it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Factor:
    """A scale, zero point or offset: one value for each block of `rows` x `k` codes, where 0 means all."""

    dtype: str
    rows: int
    k: int


@dataclass(frozen=True)
class WeightFormat:
    """The value is `(codes - zero) * scale + offset`. Types go by their names in HLO, such as "u4" or "f8e4m3fn"."""

    codes: str
    scale: Factor | None = None
    zero: Factor | None = None
    offset: Factor | None = None
