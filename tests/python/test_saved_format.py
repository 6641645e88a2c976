"""Version 1 of the saved form, spelled out in literals. People hold such files, so nothing here may follow a change."""

import json

import pytest
import torch
from fusemm.torch import from_pretrained, quantize
from safetensors.torch import load_file, save_file
from torch import nn, tensor

pytest.importorskip("transformers")

from transformers.core_model_loading import WeightRenaming

CONFIG = {
    "model_type": "mixtral",
    "vocab_size": 8,
    "hidden_size": 4,
    "intermediate_size": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
    "quantization_config": {"quant_method": "fusemm", "version": 1},
}
LAYER = "model.layers.0."


def uint8(values):
    return tensor(values, dtype=torch.uint8)


def e4m3(values):
    return tensor(values).to(torch.float8_e4m3fn)


# A layer's tensors, and the weight that they mean.
SYMMETRIC = (
    {
        "format": tensor([1, 1, 0, -1, 0]),
        "codes": uint8([[0x10, 0x32], [0x54, 0x76], [0x98, 0xBA], [0xDC, 0xFE]]),
        "scale": tensor([[1], [2], [0.5], [-1]], dtype=torch.bfloat16),
    },
    [[-8, -7, -6, -5], [-8, -6, -4, -2], [0, 0.5, 1, 1.5], [-4, -5, -6, -7]],
)
ORDERED = (
    {
        "format": tensor([1, 1, 2, -1, 3]),
        "codes": uint8([[0x10, 0x32], [0x54, 0x76], [0x98, 0xBA], [0xDC, 0xFE]]),
        "scale": tensor([[1, 2], [1, 0.5], [4, 1], [1, 1]], dtype=torch.float16),
        "zero": uint8([[0, 1], [4, 15], [8, 9], [0, 15]]),
        "order": tensor([1, 2, 3, 0], dtype=torch.int32),
    },
    [[-2, 1, 2, 4], [-5.5, 1, 2, -4], [-1, 4, 8, 2], [-3, 13, 14, 0]],
)
BLOCKS = (
    {
        "format": tensor([1, 3, 2, 2, 0]),
        "codes": e4m3([[1, 2, 3, 4], [5, 6, 7, 8], [-1, -2, -3, -4], [448, 0, 0.5, 1]]),
        "scale": tensor([[1, 2], [0.25, 4]]),
    },
    [[1, 2, 6, 8], [5, 6, 14, 16], [-1, -2, -6, -8], [112, 0, 2, 4]],
)
STATIC = (
    {
        "format": tensor([1, 1, 0, -1, 8]),
        "codes": e4m3([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]),
        "scale": tensor([[1.0], [2], [3], [4]]),
        "input_scale": tensor(0.5),
    },
    [[1, 0, 0, 0], [0, 2, 0, 0], [0, 0, 3, 0], [0, 0, 0, 4]],
)
GATE_UP = (
    {
        "format": tensor([1, 1, 0, -1, 0]),
        "codes": uint8([[[0x89, 0x88], [0x98, 0x88], [0x88, 0x89], [0x88, 0x98]], [[0x77, 0x77]] * 4]),
        "scale": tensor([[[1.0], [1], [2], [2]], [[1], [2], [3], [4]]]),
    },
    [[[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 2, 0], [0, 0, 0, 2]], [[-1] * 4, [-2] * 4, [-3] * 4, [-4] * 4]],
)
DOWN = (
    {
        "format": tensor([1, 1, 0, -1, 1]),
        "codes": uint8([[[0x01], [0x10], [0x11], [0x00]], [[0x21], [0x43], [0x65], [0x87]]]),
        "scale": torch.ones(2, 4, 1),
        "zero": uint8([[[0]] * 4, [[2]] * 4]),
    },
    [[[1, 0], [0, 1], [1, 1], [0, 0]], [[-1, 0], [1, 2], [3, 4], [5, 6]]],
)
LAYERS = {
    "self_attn.q_proj": SYMMETRIC,
    "self_attn.k_proj": ORDERED,
    "self_attn.v_proj": BLOCKS,
    "self_attn.o_proj": STATIC,
    "mlp.experts.gate_up_proj": GATE_UP,
    "mlp.experts.down_proj": DOWN,
}
TENSORS = {
    "model.embed_tokens.weight": torch.ones(8, 4),
    "model.norm.weight": torch.ones(4),
    "lm_head.weight": torch.ones(8, 4),
    LAYER + "input_layernorm.weight": torch.ones(4),
    LAYER + "post_attention_layernorm.weight": torch.ones(4),
    LAYER + "mlp.gate.weight": torch.ones(2, 4),
    **{f"{LAYER}{name}.{key}": part for name, (parts, _) in LAYERS.items() for key, part in parts.items()},
}


def load_folder(folder, tensors=TENSORS, config=CONFIG):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: part for key, part in tensors.items() if part is not None}, folder / "model.safetensors")
    return from_pretrained(folder, device="cpu", dtype=torch.float32)


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    for key, part in expected.items():
        assert (got[key].dtype, got[key].tolist()) == (part.dtype, part.tolist()), key


def test_a_folder_means_what_it_always_has(tmp_path):
    layer = load_folder(tmp_path).model.layers[0]
    for name, (_, weight) in LAYERS.items():
        assert layer.get_submodule(name).weight.tolist() == weight, name

    # Against 0.5, 17.5 rounds to 18 and 1000 stops at 224. Beside 448 it also rounds to 18, and alone it is exact.
    assert layer.self_attn.o_proj(tensor([17.5, 1000, 1, 0])).tolist() == [18, 448, 3, 0]
    assert layer.self_attn.v_proj(tensor([448, 17.5, 17.5, 0]))[0].item() == 448 + 2 * 18 + 6 * 17.5
    # SiLU leaves 32 and 64 as they are. The first expert multiplies them by 2 and 6.
    y = layer.mlp.experts(tensor([[32.0, 64, 1, 3]]), tensor([[0]]), tensor([[1.0]]))
    assert y[0].tolist() == pytest.approx([64, 384, 448, 0])


def test_saving_gives_the_same_tensors(tmp_path):
    with pytest.warns(UserWarning, match="Only fusemm will load this model"):
        load_folder(tmp_path).save_pretrained(tmp_path / "saved")
    assert_same_tensors(load_file(tmp_path / "saved" / "model.safetensors"), TENSORS)
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert config["quantization_config"] == {"format": "fusemm", "version": 1}
    assert_same_tensors(load_folder(tmp_path, config=config).state_dict(), TENSORS)


def test_a_state_dict_with_a_bias_and_an_odd_width():
    state = {
        "format": tensor([1, 1, 2, -1, 4]),
        "codes": uint8([[0xA9, 0x0B]]),
        "scale": tensor([[1.0, 4]]),
        "bias": tensor([0.5]),
    }
    layer = quantize(nn.Linear(3, 1), "int4")
    layer.load_state_dict(state)
    assert layer(tensor([1.0, 10, 100])).tolist() == [1221.5]
    assert_same_tensors(layer.state_dict(), state)
    with pytest.raises(RuntimeError, match="zero is missing"):
        layer.load_state_dict(state | {"format": tensor([1, 1, 2, -1, 5])})


def test_a_state_dict_of_int8_weights_and_inputs():
    state = {
        "format": tensor([1, 1, 0, -1, 25]),
        "codes": tensor([[-128, 127, 3]], dtype=torch.int8),
        "scale": tensor([[0.5]]),
        "zero": tensor([[-1]], dtype=torch.int8),
        "input_scale": tensor(2.0),
    }
    layer = quantize(nn.Linear(3, 1, bias=False), "fp8")
    layer.load_state_dict(state)
    assert layer.weight.tolist() == [[-63.5, 64, 2]]
    # Against 2, 34.4 rounds to 34, and the others stop at 254 and -256.
    assert layer(tensor([34.4, 1000, -1000])).tolist() == [-63.5 * 34 + 64 * 254 - 2 * 256]
    assert_same_tensors(layer.state_dict(), state)


@pytest.mark.parametrize(("bit", "weight"), [(256, [-2, 2, 0, -8 * 0.6961928]), (512, [0, -0.5, 2, 8 / 192])])
def test_a_state_dict_of_the_tables_of_bitsandbytes(bit, weight):
    state = {"format": tensor([1, 1, 2, -1, bit]), "codes": uint8([[0xF0, 0x17]]), "scale": tensor([[2.0, 8]])}
    layer = quantize(nn.Linear(4, 1, bias=False), "int4")
    layer.load_state_dict(state)
    assert layer(torch.eye(4)).flatten().tolist() == pytest.approx(weight)
    assert_same_tensors(layer.state_dict(), state)


def test_a_folder_outlives_a_renaming_in_transformers(tmp_path, monkeypatch):
    rules = [WeightRenaming(".attention.", ".self_attn."), WeightRenaming(".gate_up_proj.", ".down_proj.")]
    monkeypatch.setattr("transformers.modeling_utils.get_model_conversion_mapping", lambda *_: rules)
    older = {key.replace(".self_attn.", ".attention."): part for key, part in TENSORS.items()}
    assert_same_tensors(load_folder(tmp_path, older).state_dict(), TENSORS)


def test_an_unknown_version_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"config\.json: quantization_config\.version is 2, but .* supports only 1"):
        load_folder(tmp_path, config=CONFIG | {"quantization_config": {"quant_method": "fusemm", "version": 2}})
    with pytest.raises(ValueError, match=r"model\.safetensors: .*q_proj\.format has the version 2, but .* version 1"):
        load_folder(tmp_path, TENSORS | {LAYER + "self_attn.q_proj.format": tensor([2])})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"self_attn.k_proj.zero": None}, r"k_proj\.zero is missing"),
        ({"self_attn.k_proj.order": None}, r"k_proj\.order is missing"),
        ({"self_attn.k_proj.codes": None}, r"k_proj\.codes is missing"),
        ({"self_attn.o_proj.input_scale": None}, r"o_proj\.input_scale is missing"),
        ({"mlp.experts.down_proj.zero": None}, r"down_proj\.zero is missing"),
        ({"self_attn.q_proj.zero": uint8([[0]] * 4)}, r"q_proj\.zero is not among those that `format` lists"),
        ({"self_attn.q_proj.format": tensor([1, 1, 0, -1, 1024])}, r"q_proj\.format is \[1, 1, 0, -1, 1024\]"),
        ({"self_attn.q_proj.format": tensor([1, 1, 0, -1, 768])}, r"q_proj\.format is \[1, 1, 0, -1, 768\]"),
        ({"self_attn.k_proj.format": tensor([1, 1, 2, -1, 259])}, r"k_proj\.format is \[1, 1, 2, -1, 259\]"),
        ({"self_attn.q_proj.format": tensor([1, 1, 16, -1, 96])}, r"q_proj\.global_scale is missing"),
        ({"self_attn.q_proj.global_scale": torch.ones(4)}, r"q_proj\.global_scale is not among those"),
        ({"self_attn.q_proj.format": tensor([1, 1, 0, -1, 32])}, r"q_proj\.format is \[1, 1, 0, -1, 32\]"),
        ({"mlp.experts.down_proj.bias": torch.ones(2, 4)}, r"down_proj\.bias is not among those"),
    ],
)
def test_a_lost_or_stray_tensor_is_named(changes, message, tmp_path):
    with pytest.raises(ValueError, match=rf"model\.safetensors: the tensor .*{message}"):
        load_folder(tmp_path, TENSORS | {LAYER + key: part for key, part in changes.items()})
