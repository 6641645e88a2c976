"""NF4, whose blocks run over the flattened weight. test_checkpoint_tools.py holds it against bitsandbytes itself."""

from pathlib import Path

import checkpoint_writers as writers
import pytest
import torch
from fusemm._formats.config import Section
from fusemm._formats.layer import Site
from fusemm._formats.methods import format_of
from fusemm.torch import from_pretrained
from fusemm.torch._tensors.slicing import take_columns
from fusemm.torch._tensors.stored import LayerTensors, read
from tiny_models import error, tiny_model, tokens, transformers

NF4, STATE = writers.nf4(), "weight.quant_state.bitsandbytes__nf4"


def weight_of(tensors, shape, config=NF4.config):
    tensors = LayerTensors({key: part for key, part in tensors.items() if part is not None}, "proj.", "cpu")
    return read(tensors, format_of(Section(config, Path("config.json"))).layer(Site(tensors, shape)), shape).weight


def stored(form, shape):
    tensors, weight = form.layer(*shape)
    return {f"proj.{key}": part for key, part in tensors.items()}, weight


@pytest.mark.parametrize(("shape", "group"), [((24, 128), 64), ((23, 80), 16), ((21, 67), 1), ((9, 8), 8)])
@pytest.mark.parametrize("is_nested", [False, True])
def test_blocks_may_cross_the_ends_of_rows(shape, group, is_nested):
    tensors, expected = stored(writers.nf4(is_nested), shape)
    weight = weight_of(tensors, shape, {"load_in_4bit": True})  # As older versions of transformers write it.
    assert weight.block == (1, group) and torch.equal(weight.dequantize(), expected)


def test_a_shard_that_starts_within_a_group_is_filled_with_zeros():
    tensors, expected = stored(NF4, (4, 128))
    shard = take_columns(weight_of(tensors, (4, 128)), range(80, 128)).dequantize()
    assert torch.equal(shard, torch.nn.functional.pad(expected[:, 80:], (16, 0)))


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("weight", torch.zeros(63, 1, dtype=torch.uint8), r"has 63 elements, but a weight of \[2, 64\] calls for 64"),
        ("weight.absmax", torch.ones(3, dtype=torch.uint8), r"has the shape \[3\]"),
        ("weight.nested_absmax", None, "is missing"),
        ("weight.nested_absmax", torch.tensor([torch.nan]), "holds NaN"),
        ("weight.quant_map", torch.arange(16.0), "is .*, but such codes stand for"),
        (STATE, None, "is missing"),
        (STATE, torch.tensor([255], dtype=torch.uint8), "is not valid JSON"),
        (STATE, writers.json_bytes({"shape": [2, 64], "blocksize": 64}), "lacks the nested_blocksize"),
        (STATE, writers.json_bytes({"nested_blocksize": 8, "nested_offset": 0}), "is .*no matrix's shape"),
        (STATE, NF4.layer(64, 2)[0][STATE], r"gives the shape \[64, 2\], but the config calls for \[2, 64\]"),
    ],
)
def test_a_bad_tensor_is_named(key, tensor, message):
    with pytest.raises(ValueError, match=rf"proj\.{key} {message}"):
        weight_of(stored(NF4, (2, 64))[0] | {f"proj.{key}": tensor}, (2, 64))


def test_llm_int8_in_the_tiles_of_a_gpu_is_refused():
    tensors = {"proj.weight": torch.ones(2, 4).char(), "proj.SCB": torch.ones(2), "proj.weight_format": torch.tensor(3)}
    with pytest.warns(UserWarning, match="load_in_8bit"), pytest.raises(ValueError, match="weight_format is not 0"):
        weight_of(tensors, (2, 4), {"load_in_8bit": True})


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_model_runs_and_is_saved_with_its_codes(architecture, tmp_path):
    plain = writers.write(tiny_model(architecture), NF4, tmp_path)
    model = from_pretrained(tmp_path, device="cpu", dtype=torch.float32)
    logits = model(tokens()).logits
    assert error(logits, transformers.AutoModelForCausalLM.from_pretrained(plain)(tokens()).logits) < 1e-5
    with pytest.warns(UserWarning, match="Only fusemm will load this model.*bitsandbytes"):
        model.save_pretrained(tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved", device="cpu", dtype=torch.float32)
    again.load_state_dict(model.state_dict())
    assert torch.equal(again(tokens()).logits, logits)
