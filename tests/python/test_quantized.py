"""`Quantized` as files and PyTorch's tracers know it."""

import dataclasses
import io
import pickle
import pickletools
from pathlib import Path

import fusemm.torch as ft
import pytest
import torch
from layers import assert_same_bits, randn
from torch.utils import _pytree

# What saved/quantized.pt holds. Release 0.1.0 wrote it with torch.save.
SAVED = ft.Quantized(
    torch.arange(8, dtype=torch.uint8).view(2, 4),
    torch.tensor([[0.5, 1], [2, 4]], dtype=torch.float16),
    zero=torch.tensor(8, dtype=torch.uint8),
    block=(1, 2),
    order=torch.tensor([3, 1, 0, 2]),
    bits=4,
)


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_file_of_the_first_release_loads(weights_only):
    loaded = torch.load(Path(__file__).parent / "saved/quantized.pt", weights_only=weights_only)
    assert type(loaded) is ft.Quantized
    assert_same_bits(loaded, SAVED)


def test_files_name_the_class_as_they_always_have():
    names = [name for opcode, name, _ in pickletools.genops(pickle.dumps(SAVED, protocol=2)) if opcode.name == "GLOBAL"]
    assert [name for name in names if "fusemm" in name] == ["fusemm.torch._quantized Quantized"]


def test_dynamo_traces_the_class_and_its_methods():
    def doubled(weight):
        made = ft.Quantized(weight.codes, weight.scale * 2, zero=weight.zero, block=weight.block, order=weight.order)
        return made, made.dequantize()

    made, value = torch.compile(doubled, fullgraph=True, backend="aot_eager")(SAVED)
    assert_same_bits(made, dataclasses.replace(SAVED, scale=SAVED.scale * 2, bits=None))
    assert_same_bits(value, SAVED.dequantize() * 2)


def test_an_exported_program_that_takes_one_is_saved_and_loaded():
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return ft.linear(x, weight)

    x, weight, file = randn(3, 128), ft.quantize_tensor(randn(16, 128), ft.Quantization(torch.int8)), io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (x, weight)), file)
    assert_same_bits(torch.export.load(io.BytesIO(file.getvalue())).module()(x, weight), ft.linear(x, weight))


def test_a_serialized_tree_names_the_public_class():
    leaves, tree = _pytree.tree_flatten(SAVED)
    text = _pytree.treespec_dumps(tree)
    assert '"fusemm.torch.Quantized"' in text
    assert_same_bits(_pytree.tree_unflatten(leaves, _pytree.treespec_loads(text)), SAVED)
