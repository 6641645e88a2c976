"""How a checkpoint stores a quantized layer of [N, K] weights. Stored types go by NumPy's and PyTorch's names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .cache import CacheScheme
from .weight_format import Factor, WeightFormat

FLOATS = ("bfloat16", "float16", "float32", "float64")
WORDS = ("int32", "int16", "int8", "int64")
EXPONENTS = ("uint8",)
"""How E8M0 is stored."""
E2M1, E4M3, E8M0, INT8 = "f4e2m1fn", "f8e4m3fn", "f8e8m0fnu", "s8"
NF4, BNB_FP4 = "f4normal", "f4bitsandbytes"
"""HLO has no such types. Like E2M1, they are places in a table of 16 values."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def bits_of(codes: str) -> int:
    return int(codes[1])


def is_integer(codes: str) -> bool:
    return not codes.startswith("f")


@dataclass(frozen=True)
class Stored:
    """One tensor of a layer. Integer codes and zero points are unsigned, once `bias` has been added."""

    name: str
    dtypes: tuple[str, ...] = FLOATS
    axes: str = "nk"
    """The weight's axis along each dimension, which a shard of N or K cuts. "1" is a dimension of one element."""
    packed: str = ""
    """The axis along which several values share a word, from its lowest bits up."""
    fields: tuple[int, ...] = ()
    """The field of its word that holds each value, if they are not in order."""
    run: int = 0
    """The last dimension is stored as two, of which the second has this size."""
    is_flat: bool = False
    """The rows follow one another with no gap. Its words are bytes, which may be stored as any of `dtypes`."""
    bias: int = 0
    """The writer took it from each field in one subtraction for the word, so borrows crossed the fields."""
    may_be_overwritten: bool = False
    """Where that subtraction gave -1, the writer may have filled the rest of the word."""
    is_optional: bool = False
    """Only an activation order may be."""
    is_inverse: bool = False
    """A scale that divides."""
    of_code: int = 1
    """A scale that is stored as the value of this code."""
    ruled_out: str = ""
    """If the tensor must leave the weight as it is, what is wrong with one that does not."""

    @property
    def _word_bits(self) -> int:
        return int(self.dtypes[0].rpartition("int")[2])

    def shape(self, n: int, k: int, bits: int) -> tuple[int, ...]:
        """For `n` x `k` values, which have `bits` each if they are packed."""
        sizes = {"n": n, "k": k, "1": 1}
        if self.packed:
            sizes[self.packed] = ceil_div(sizes[self.packed] * bits, self._word_bits)
        shape = tuple(sizes[axis] for axis in self.axes)
        return (*shape[:-1], ceil_div(shape[-1], self.run), self.run) if self.run else shape

    def sizes(self, tensors: "Tensors", bits: int) -> dict[str, int]:
        """The inverse of `shape`, by axis. It takes a last word for full."""
        shape = tensors.shape_of(self.name)
        if len(shape) != (count := len(self.axes) + bool(self.run)):
            raise tensors.error(self.name, f"has the shape {list(shape)}, but a layer's has {count} dimensions")
        sizes = dict(zip(self.axes, (*shape[:-2], shape[-2] * shape[-1]) if self.run else shape, strict=True))
        if self.packed:
            sizes[self.packed] = sizes[self.packed] * self._word_bits // bits
        return sizes


def signed_bytes(name: str, bits: int = 8) -> Stored:
    """Codes or zero points that have a byte each, and lie around 0."""
    return Stored(name, ("int8",), bias=2 ** (bits - 1))


def nibbles(name: str) -> Stored:
    return Stored(name, ("uint8",), packed="k")


@dataclass(frozen=True)
class CodedScales:
    """Scales that are quantized themselves. The value of a byte is `table[byte] * scale + offset`."""

    table: str
    scale: str
    block: int
    """So many bytes share an element of `scale`."""
    offset: float


@dataclass(frozen=True)
class LayerFormat:
    codes: Stored
    scale: Stored
    weight: WeightFormat
    """Unsigned codes with no zero points have the middle of their range for one."""
    zero: Stored | None = None
    groups: Stored | None = None
    """Each column's group, which gives an activation order."""
    order: Stored | None = None
    """The columns in the order in which they make up the groups."""
    global_scale: Stored | None = None
    """A second scale, for whole rows."""
    flat_block: int = 0
    """A stored scale is for this many values of the flattened weight. Each of the layer's groups takes a copy."""
    coded_scales: CodedScales | None = None
    table: str = ""
    """A tensor that repeats what the codes stand for."""
    has_bias: bool = False
    input_block: int | None = None
    """The input is rounded, with a dynamic scale for this many columns of a token. 0 is all of them."""
    input_scale: Stored | None = None
    """The input is rounded against this static scale."""
    input_codes: str = E4M3
    """What it is rounded to, if it is."""
    asks_for_fp4_input: bool = False
    """fusemm leaves that rounding out."""
    skips_input_rounding: bool = False
    """The checkpoint asks for another one that fusemm lacks, such as int8 with zero points."""
    uncut_group: int = 0
    """The size that the groups had, if the writer cut each into parts with one scale."""
    constants: Mapping[str, list[int]] = field(default_factory=dict)
    """Tensors of integers that say what is known already."""
    unused: tuple[str, ...] = ()
    """Tensors that the layer may have for a rounding that we leave out."""
    is_verbatim: bool = False
    """The layer must give back the very tensors that it was read from, even those that change nothing."""
    why: str = ""
    """The settings that call for these types and shapes."""

    @property
    def block(self) -> tuple[int, int]:
        return (self.weight.scale.rows, self.weight.scale.k) if self.weight.scale else (0, 0)

    @property
    def bits(self) -> int:
        return bits_of(self.weight.codes)

    @property
    def scale_type(self) -> str:
        return self.weight.scale.dtype if self.weight.scale else "f32"


def scaled(codes: str, block: tuple[int, int], *, zero: str | None = None, scale: str = "f32") -> WeightFormat:
    """A config does not say which float its scales are, so "f32" stands for any."""
    return WeightFormat(codes, Factor(scale, *block), Factor(zero, *block) if zero else None)


MXFP4, NVFP4 = scaled(E2M1, (1, 32), scale=E8M0), scaled(E2M1, (1, 16), scale=E4M3)


class Tensors(Protocol):
    """Those of one layer. A config leaves some things open, such as the name of a scale."""

    def __contains__(self, name: str) -> bool: ...
    def dtype_of(self, name: str) -> str | None: ...
    def shape_of(self, name: str) -> tuple[int, ...]: ...
    def holds_only(self, name: str, value: int) -> bool: ...
    def read(self, name: str, dtypes: Collection[str], shape: tuple[int, ...] | None) -> Any: ...
    def error(self, name: str, problem: str) -> ValueError: ...


class Site(NamedTuple):
    """What a format may ask of a layer."""

    tensors: Tensors
    shape: tuple[int, ...]
    names: tuple[str, ...] = ()
    """In the checkpoint, and in the model's present class."""
    classes: tuple[str, ...] = ()


class CheckpointFormat:
    """A `quant_method` with its settings."""

    codes: tuple[str, ...] = ("weight",)
    """The names that a quantized layer's codes may have, and others that only such a layer has."""
    has_rounding_scales = False
    """Scales of inputs and outputs divide a value only for it to be rounded, and multiplied again."""
    keeps_dtypes = False
    """Each tensor has the type that it ran in."""
    cache: CacheScheme | None = None
    unneeded: tuple[str, ...] = ()
    """Regular expressions, to search keys for. The checkpoint may have such tensors, which no run needs."""

    def layer(self, site: Site) -> LayerFormat:
        raise NotImplementedError

    def shape_of(self, site: Site) -> tuple[int, int]:
        """The [N, K] of a layer by its tensors alone, for a site that has no shape."""
        layer = self.layer(site._replace(shape=(1, 1)))  # The size decides only about scales and inputs.
        sizes = layer.codes.sizes(site.tensors, layer.bits)
        # These have one element for each value, where the codes may fill up their last word.
        if (columns := layer.order or layer.groups) and columns.name in site.tensors:
            sizes |= columns.sizes(site.tensors, layer.bits)
        if layer.codes.packed == "n" and layer.block[0] == 1:
            sizes["n"] = layer.scale.sizes(site.tensors, layer.bits)["n"]
        return sizes["n"], sizes["k"]
