"""What a packed weight holds, as a line of text that operators can take."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

_VERSION = "fusemm-1"
PARTS = ("codes", "scale", "zero", "offset", "order")


class Part(NamedTuple):
    name: str  # One of PARTS.
    dtype: str
    shape: tuple[int, ...]


def _sizes_text(sizes: tuple[int, ...]) -> str:
    return ",".join(map(str, sizes))


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(",") if size)


@dataclass(frozen=True)
class Format:
    parts: tuple[Part, ...]  # The codes come first.
    block: tuple[int, ...] | None
    gate: str | None
    input_dtype: str
    digest: str = ""  # Program::packing.

    def __str__(self) -> str:
        parts = (f"{name}:{dtype}:{_sizes_text(shape)}" for name, dtype, shape in self.parts)
        return ";".join(
            [_VERSION, self.gate or "", _sizes_text(self.block or ()), self.input_dtype, self.digest, *parts]
        )


# These two are plain enough for Dynamo to trace.
def gate_of(text: str) -> str | None:
    return text.split(";")[1] or None


def shape_of(text: str) -> list[int]:
    return [int(size) for size in text.split(";")[5].split(":")[2].split(",")]


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Format:
    try:
        version, gate, block, input_dtype, digest, *rest = text.split(";")
        parts = tuple(Part(name, dtype, _sizes(shape)) for name, dtype, shape in (part.split(":") for part in rest))
        names = [part.name for part in parts]
        if version == _VERSION and names[:1] == ["codes"] and names == [name for name in PARTS if name in names]:
            return Format(parts, _sizes(block) or None, gate or None, input_dtype, digest)
    except ValueError:
        pass
    raise ValueError(f"weight.format is not that of a weight that this release has packed: {text!r}")
