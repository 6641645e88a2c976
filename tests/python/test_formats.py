"""The descriptions of checkpoint formats, and their reader, as a server that loads its own files would use them."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import checkpoint_writers as writers
import pytest
import torch
from fusemm._formats.config import Section
from fusemm._formats.layer import Site, scaled
from fusemm._formats.methods import format_of
from fusemm.torch._tensors.stored import LayerTensors, read, write

SHAPE = 256, 384
FORMATS = {
    "gptq": writers.gptq(),
    "gptq-8-bits": writers.gptq(bits=8),
    "awq": writers.awq(),
    "compressed-8-bits": writers.compressed_packed(symmetric=False, bits=8),
    "compressed-int4": writers.compressed_packed(symmetric=False),
    "compressed-fp8": writers.compressed_fp8("block", "tensor"),
    "fp8": writers.block_fp8(),
    "inverse-fp8": writers.inverse_fp8("block"),
}


def describe(form, tensors, shape=SHAPE):
    site = Site(LayerTensors(tensors, "", "cpu"), shape, ("proj",), ("Linear",))
    return format_of(Section(form.config, Path("config.json"))).layer(site)


def test_the_descriptions_import_no_framework():
    script = """
import importlib, pkgutil, sys
import fusemm._formats as package
for module in pkgutil.iter_modules(package.__path__):
    importlib.import_module(f"{package.__name__}.{module.name}")
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "fusemm._formats.gptq" in modules
    assert not {"torch", "numpy", "jax", "transformers", "safetensors"} & set(modules)


@pytest.mark.parametrize("axis", "nk")
@pytest.mark.parametrize("name", FORMATS)
def test_stored_tensors_are_sharded_along_the_described_axes(name, axis):
    tensors, weight = FORMATS[name].layer(*SHAPE)
    layer, count = describe(FORMATS[name], tensors), {"n": 2, "k": 3}[axis]
    shard = {
        part.name: tensors[part.name].chunk(count, part.axes.index(axis))[-1]
        for part in (layer.codes, layer.scale, layer.zero)
        if part
    }
    expected = weight.chunk(count, "nk".index(axis))[-1]
    layer = replace(layer, groups=None, input_scale=None)
    assert torch.equal(read(LayerTensors(shard, "", "cpu"), layer, expected.shape).weight.dequantize(), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_the_described_weight_format_is_that_of_the_weight(name):
    tensors, _ = FORMATS[name].layer(*SHAPE)
    layer = describe(FORMATS[name], tensors)
    weight = read(LayerTensors(tensors, "", "cpu"), layer, SHAPE).weight
    codes = {torch.uint8: f"u{weight.bits or 8}", torch.float8_e4m3fn: "f8e4m3fn"}[weight.codes.dtype]
    assert layer.weight == scaled(codes, weight.block, zero=None if weight.zero is None else codes)


@pytest.mark.parametrize("name", ["compressed-int4", "compressed-8-bits", "compressed-fp8"])
def test_writing_gives_the_tensors_that_were_read(name):
    tensors, _ = FORMATS[name].layer(*SHAPE)
    layer = describe(FORMATS[name], tensors)
    written = write(read(LayerTensors(tensors, "", "cpu"), layer, SHAPE), layer, "cpu")
    assert {key: (part.dtype, part.tolist()) for key, part in written.items()} == {
        key: (part.dtype, part.tolist()) for key, part in tensors.items()
    }


@pytest.mark.parametrize(
    ("form", "shape"),
    [
        *((form, (24, 96)) for form in (*FORMATS.values(), writers.fp4("nvfp4"), writers.fp4("modelopt"))),
        *((FORMATS[name], (5, 67)) for name in ("gptq", "awq", "compressed-int4", "fp8")),  # Words that are not full.
        (writers.nf4(), (5, 67)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*asks for less precision")
def test_the_tensors_alone_give_a_layers_shape(form, shape):
    site = Site(LayerTensors(form.layer(*shape)[0], "", "cpu"), (), ("proj",), ("Linear",))
    assert format_of(Section(form.config, Path("config.json"))).shape_of(site) == shape
