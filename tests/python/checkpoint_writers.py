"""Writes checkpoints from the formats' descriptions, with random codes. test_checkpoint_tools.py uses real tools."""

import json
import re
from dataclasses import dataclass
from functools import partial

import torch
from fusemm.torch import NF4
from safetensors.torch import load_file, save_file


@dataclass
class Format:
    config: dict
    layer: object
    """From (rows, columns) to a layer's tensors and the weight that they mean. gpt-oss has none."""


def words(fields, bits=4, order=None):
    """32 bits of fields of the last dimension to each word, as unsigned int64."""
    count = 32 // bits
    fields = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % count)).unflatten(-1, (-1, count))
    return sum(fields[..., column] << bits * place for place, column in enumerate(order or range(count)))


def int_layer(rows, columns, group, symmetric, shuffled, bits=4):
    groups = torch.arange(columns) // group
    count = groups.max() + 1
    if shuffled:  # Layers with one input have one order.
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
    codes = torch.randint(2**bits, (rows, columns))
    zero = torch.full((rows, count), 2**bits // 2) if symmetric else torch.randint(2**bits, (rows, count))
    scale = ((torch.rand(rows, count) * 0.02 + 0.005) * 16 / 2**bits).half()
    return codes, zero, scale, groups.int(), (codes - zero[:, groups]) * scale[:, groups].float()


def gptq(version=1, group=32, symmetric=False, shuffled=False, bits=4):
    def layer(rows, columns):
        size, pack = max(group, 0) or columns, partial(words, bits=bits)
        codes, zero, scale, groups, weight = int_layer(rows, columns, size, symmetric, shuffled, bits)
        zeros = pack(zero.T) - (pack(torch.ones(32 // bits)) if version == 1 else 0)
        return {"qweight": pack(codes).T.int(), "qzeros": zeros.int(), "scales": scale.T, "g_idx": groups}, weight

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": shuffled}
    return Format(config | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}, layer)


def awq():
    def layer(rows, columns):
        codes, zero, scale, _, weight = int_layer(rows, columns, 32, False, False)
        pack = partial(words, order=[0, 2, 4, 6, 1, 3, 5, 7])
        return {"qweight": pack(codes.T).int(), "qzeros": pack(zero.T).int(), "scales": scale.T}, weight

    return Format({"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}, layer)


def compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


def compressed_packed(symmetric=True, shuffled=False, bits=4):
    def layer(rows, columns):
        codes, zero, scale, groups, weight = int_layer(rows, columns, 32, symmetric, shuffled, bits)
        tensors = {
            "weight_packed": words(codes, bits).int(),
            "weight_scale": scale,
            "weight_shape": torch.tensor(codes.shape),
        }
        tensors |= {} if symmetric else {"weight_zero_point": words(zero.T, bits).T.int()}
        return tensors | ({"weight_g_idx": groups} if shuffled else {}), weight

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": 32}
    return Format(compressed("pack-quantized", weights | {"actorder": "group" if shuffled else None}), layer)


def compressed_int8(strategy, inputs, symmetric=True):
    """With a byte for each code."""

    def layer(rows, columns):
        codes, zero, scale, *_ = int_layer(rows, columns, columns, symmetric, False, 8)
        zero, scale = (part[: 1 if strategy == "tensor" else rows] for part in (zero, scale))
        tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scale}
        tensors |= {} if symmetric else {"weight_zero_point": (zero - 128).to(torch.int8)}
        tensors |= {"input_scale": torch.tensor([0.03])} if inputs == "tensor" else {}
        return tensors, (codes - zero) * scale.float()

    weights = {"num_bits": 8, "type": "int", "symmetric": symmetric, "strategy": strategy}
    activations = {"num_bits": 8, "type": "int", "strategy": inputs, "dynamic": inputs != "tensor"}
    return Format(compressed("int-quantized", weights, activations if inputs else None), layer)


def fp8_layer(rows, columns, block, scale_name="weight_scale", static=False):
    height, width = block[0] or rows, block[1] or columns
    codes = (torch.randn(rows, columns) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = torch.rand(-(-rows // height), -(-columns // width)) * 0.001 + 0.0005
    weight = codes.float() * scale[torch.arange(rows) // height][:, torch.arange(columns) // width]
    tensors = {"weight": codes, scale_name: scale if any(block) else scale.flatten()}
    return tensors | ({"input_scale": torch.tensor([0.03])} if static else {}), weight


def compressed_fp8(strategy, inputs):
    block = {"tensor": (0, 0), "channel": (1, 0), "block": (128, 128)}[strategy]
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, "block_structure": [128, 128]}
    activations = {"num_bits": 8, "type": "float", "strategy": inputs, "dynamic": inputs != "tensor", "group_size": 128}
    config = compressed("float-quantized", weights, activations if inputs else None)
    return Format(config, partial(fp8_layer, block=block, static=inputs == "tensor"))


def block_fp8():
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return Format(config, partial(fp8_layer, block=(128, 128), scale_name="weight_scale_inv"))


def tensor_fp8():
    return Format({"quant_method": "fp8", "activation_scheme": "static"}, partial(fp8_layer, block=(0, 0), static=True))


def inverse_fp8(method):
    """GPTQModel's. The scales are powers of two, so that dividing by them and multiplying by their inverses agree."""
    height, width = {"tensor": (2**20, 2**20), "row": (1, 2**20), "block": (32, 32)}[method]

    def layer(rows, columns):
        codes = fp8_layer(rows, columns, (0, 0))[0]["weight"]
        inverse = 2.0 ** torch.randint(9, 12, (-(-rows // height), -(-columns // width)))
        weight = codes.float() / inverse[torch.arange(rows) // height][:, torch.arange(columns) // width]
        return {"weight": codes, "weight_scale_inv": inverse if method == "block" else inverse.squeeze()}, weight

    config = {"quant_method": "fp8", "method": "fp8", "bits": 8, "group_size": -1, "format": "float8_e4m3fn"}
    config |= {"weight_scale_method": method, "weight_scale_semantics": "inverse"}
    return Format(config | ({"weight_block_size": [height, width]} if method == "block" else {}), layer)


def to_fp4(weight, group, global_scale=None):
    """Pairs of codes, their scales as they are stored, and the codes' values."""
    groups = weight.unflatten(-1, (-1, group)) / (1 if global_scale is None else global_scale)
    scale = groups.abs().amax(-1) / 6
    if global_scale is None:
        stored = (scale.log2().ceil() + 127).to(torch.uint8)
        scale = 2.0 ** (stored.float() - 127)
    else:
        stored = scale.clamp(max=448).to(torch.float8_e4m3fn)
        scale = stored.float()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    places = torch.bucketize(groups.abs() / scale[..., None], (magnitudes[1:] + magnitudes[:-1]) / 2)
    codes = (places + 8 * (groups < 0)).flatten(-2).to(torch.uint8)
    return codes[..., 0::2] + 16 * codes[..., 1::2], stored, (magnitudes[places] * groups.sign()).flatten(-2)


def fp4_layer(weight, form, peak=1.0):
    """NVFP4's global scale makes room for weights up to `peak`."""
    group, second = (32, None) if form == "mxfp4" else (16, torch.tensor(peak / 6 / 448))
    pairs, stored, values = to_fp4(weight, group, second)
    if form == "mxfp4":
        tensors, scale = {"weight_packed": pairs}, 2.0 ** (stored.float() - 127)
    elif form == "nvfp4":
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / second[None]}
        scale = stored.float() / tensors["weight_global_scale"]
    else:
        tensors = {"weight": pairs, "weight_scale_2": second, "input_scale": torch.tensor(0.003)}
        scale = stored.float() * second
    return tensors | {"weight_scale": stored}, values * scale.repeat_interleave(group, -1)


def modelopt_config(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "producer": {"name": "modelopt", "version": "0.49.0"}}


def fp4_config(form, rounds_inputs=False):
    if form == "modelopt":
        return modelopt_config("NVFP4") | {"group_size": 16}
    strategy, group, dtype = ("group", 32, "uint8") if form == "mxfp4" else ("tensor_group", 16, "float8_e4m3fn")
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": strategy, "group_size": group}
    weights |= {"dynamic": False, "scale_dtype": f"torch.{dtype}"}
    inputs = weights | {"dynamic": form == "mxfp4" or "local"}
    return compressed(f"{form}-pack-quantized", weights, inputs if rounds_inputs else None)


def fp4(form):
    """`form` is "mxfp4" or "nvfp4" of compressed-tensors, or "modelopt". No two layers have one global scale."""
    return Format(
        fp4_config(form), lambda *shape: fp4_layer(0.1 * torch.randn(shape), form, 1 + 4 * torch.rand(()).item())
    )


def modelopt_fp8():
    return Format(modelopt_config("FP8"), partial(fp8_layer, block=(0, 0), static=True))


def nf4(is_nested=True):
    """As bitsandbytes writes it. Double quantization has smaller blocks here, so that a small layer has several."""

    def layer(rows, columns):
        count, blocks = rows * columns, -(-rows * columns // 64)
        codes, table = torch.randint(16, (count + count % 2,)), torch.tensor(NF4)
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [rows, columns]}
        scale = torch.rand(blocks) * 0.2 + 0.1
        tensors = {"weight": (16 * codes[0::2] + codes[1::2]).byte()[:, None], "weight.absmax": scale}
        if is_nested:
            places, values, second = (
                torch.randint(256, (blocks,)),
                torch.linspace(-1, 1, 256),
                torch.rand(-(-blocks // 8)),
            )
            scale = values[places] * (second / 8).repeat_interleave(8)[:blocks] + 0.25
            tensors |= {"weight.absmax": places.byte(), "weight.nested_absmax": second / 8}
            tensors["weight.nested_quant_map"] = values
            state |= {"nested_blocksize": 8, "nested_dtype": "float32", "nested_offset": 0.25}
        tensors |= {"weight.quant_map": table, "weight.quant_state.bitsandbytes__nf4": json_bytes(state)}
        return tensors, (table[codes[:count]] * scale.repeat_interleave(64)[:count]).view(rows, columns)

    return Format({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, layer)


def json_bytes(values):
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)


def gpt_oss_experts(key, weight):
    """The tensors for a parameter of [experts, K, N], and the value that they give it."""
    tensors, meant = fp4_layer(weight.mT.contiguous(), "mxfp4")
    blocks = tensors["weight_packed"].unflatten(-1, (-1, 16))
    return {f"{key}_blocks": blocks, f"{key}_scales": tensors["weight_scale"]}, meant.mT.contiguous()


def gpt_oss():
    return Format({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}, None)


def write(model, form, folder, *, shards=1, pattern=r"(_proj|\.w[123]|dense\w*|query_key_value)\.weight$"):
    """Gives an unquantized folder with the same weights."""
    plain = folder / "plain"
    model.save_pretrained(plain)
    weights, tensors = load_file(plain / "model.safetensors"), {}
    torch.manual_seed(2)
    for key, weight in weights.items():
        if form.layer is None and key.endswith("_proj"):  # Large enough to be clamped.
            parts, weights[key] = gpt_oss_experts(key, weight * (6 if "gate_up" in key else 0.05))
            tensors |= parts
        elif form.layer and re.search(pattern, key):
            parts, weights[key] = form.layer(*weight.shape)
            tensors |= {key.removesuffix("weight") + name: part.contiguous() for name, part in parts.items()}
        else:
            tensors[key] = weight
    save_file({key: weight.clone() for key, weight in weights.items()}, plain / "model.safetensors", {"format": "pt"})

    config = json.loads((plain / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": form.config}))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
    else:  # Dealt out in turn, so that a layer's tensors lie in several files.
        files = {key: f"model-{number % shards}.safetensors" for number, key in enumerate(tensors)}
        for file in set(files.values()):
            save_file({key: tensor for key, tensor in tensors.items() if files[key] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return plain


def edit_config(folder, **changes):
    """A key of the model's config, or a path with "__" for dots in its quantization_config."""
    config = json.loads((folder / "config.json").read_text())
    for path, value in changes.items():
        *parents, key = path.split("__")
        section = config if path in config else config["quantization_config"]
        for parent in parents:
            section = section[parent]
        section[key] = value
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensor(folder, key, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    if change is None:
        del tensors[key]
    else:
        tensors[key] = change(tensors[key])
    save_file(tensors, folder / "model.safetensors")


def add_fp8_cache(folder, strategy="tensor", names=("k_scale", "v_scale"), layers=1, **settings):
    """Gives the scales, by layer and part. The keys' are so small that some are clamped."""
    scales = torch.tensor([[0.003, 0.005], [0.02, 0.05]])[:, : 2 if strategy == "attn_head" else 1].view(2, -1, 1, 1)
    scales = [scales * (1 + layer / 3) for layer in range(layers)]
    for layer, pair in enumerate(scales):
        for name, scale in zip(names, pair, strict=True):
            add_tensor(folder, f"model.layers.{layer}.self_attn.{name}", scale.clone())
    scheme = {"num_bits": 8, "type": "float", "strategy": strategy, "dynamic": False}
    edit_config(folder, **settings or {"kv_cache_scheme": scheme})
    return scales


def add_tensor(folder, key, tensor):
    tensors = {name: stored.clone() for name, stored in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {key: tensor}, folder / "model.safetensors", {"format": "pt"})
