"""The formats that GPTQModel writes, among other tools: GPTQ, AWQ, and FP8 with scales that divide.

The keys follow the sources of GPTQModel 7.7, AutoGPTQ, optimum 2.3, AutoRound 0.16, AutoAWQ 0.2.9, and transformers
4.46 and 5.17.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

from . import cache
from .config import SPARED_LAYERS, UNROUNDED, Keys, Section, deferred
from .fp8 import CODES, E4M3_NAMES
from .layer import E4M3, WORDS, CheckpointFormat, LayerFormat, Site, Stored, scaled

_TRANSFORMERS = """
    batch_size block_name_to_quantize cache_block_outputs dataset disable_exllama do_fuse exllama_config
    fuse_max_seq_len max_input_length model_seqlen module_name_preceding_first_block modules_to_fuse pad_token_id
    tokenizer use_cuda_fp16 use_exllama
"""
_GPTQMODEL = """
    act_group_aware damp_auto_increment damp_percent fallback foem gptaq hessian meta model_file_base_name
    model_name_or_path mse smooth smoother static_groups true_sequential
"""
_NO_ROTATION = "fusemm applies no Hadamard transform to activations"
AUTOROUND = Keys(
    "",
    """
    act_data_type act_dynamic act_group_size act_sym amp autoround_version batch_size block_name_to_quantize dataset
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps iters
    low_gpu_mem_usage lr minmax_lr model_free modules_to_not_convert nsamples provider quant_block_list scale_dtype
    seqlen static_attention_granularity static_kv_granularity supported_types to_quant_block_names train_bs
    """,
    coarser={"act_bits": UNROUNDED, "static_attention_dtype": UNROUNDED, "static_kv_dtype": cache.UNQUANTIZED},
    refused=dict.fromkeys(["rotation_config", "spinquant_config"], _NO_ROTATION),
)
"""What it writes into a config of any format."""
INT_TYPES = ["int", "int_sym", "int_asym"]
_SHARED = "quant_method method bits group_size format checkpoint_format pack_dtype dynamic"
_INT = f"{_SHARED} w_bit wbits q_group_size version backend"
_INT_HARMLESS = SPARED_LAYERS + _TRANSFORMERS + _GPTQMODEL + AUTOROUND.harmless
_INT_ONLY = {"data_type": INT_TYPES}
_REFUSED = {
    **AUTOROUND.refused,
    "rotation": _NO_ROTATION,
    "adapter": "fusemm applies no low-rank correction to a layer",
    "is_marlin_format": "fusemm does not read Marlin's layout",
}
_keys = partial(Keys, coarser={"activation": UNROUNDED, **AUTOROUND.coarser}, refused=_REFUSED)
_GPTQ = _keys(f"{_INT} sym desc_act", _INT_HARMLESS, _INT_ONLY)
_AWQ = _keys(_INT, f"{_INT_HARMLESS} sym desc_act zero_point", {**_INT_ONLY, "pack_dtype": ["int32"]})
_FP8 = _keys(
    f"{_SHARED} weight_scale_method weight_block_size",
    f"{SPARED_LAYERS} {_GPTQMODEL} desc_act",
    {key: [*E4M3_NAMES, "fp8"] for key in ("format", "checkpoint_format", "fmt")}
    | {"bits": [8], "group_size": [-1], "sym": [True], "weight_scale_semantics": ["inverse"]},
)
_MAY_DIFFER = {"bits", "group_size", "desc_act", "sym", "backend"}
COPIES_AGREE = {*_GPTQ.followed.split(), *_FP8.followed.split(), *_GPTQ.only, *_FP8.only, *_REFUSED} - _MAY_DIFFER
"""In config.json and a tool's own file. Published copies differ on the rest, where a wrong value fits no tensor."""

_LAYOUT = ("checkpoint_format", "format", "version")
_GROUPS = Stored("g_idx", ("int32", "int64"), "k", is_optional=True)


def _integers(config: Section, codes: Stored, groups: Stored, widths: list[int]) -> LayerFormat:
    bits = config.choice(config.spelling("bits", "w_bit", "wbits"), widths)
    if config.says("backend", "llm-awq"):
        raise config.error("backend", "fusemm does not read that layout")
    size = config.group_size(config.spelling("group_size", "q_group_size"))
    weight, why = scaled(f"u{bits}", (1, size), zero=f"u{bits}"), f"bits {bits}, group_size {size or -1}"
    return LayerFormat(codes, Stored("scales", axes="kn"), weight, replace(codes, name="qzeros"), groups, why=why)


def gptq_layer(config: Section, layout: str, why: str) -> LayerFormat:
    """`layout` is "gptq" or "gptq_v2", and `why` is the setting that says so."""
    codes = Stored("qweight", (config.choice("pack_dtype", WORDS, "int32"),), "kn", packed="k")
    layer = _integers(config, codes, replace(_GROUPS, is_optional=not config.get("desc_act", bool, False)), [4, 8])
    zero = replace(codes, name="qzeros", packed="n")
    if layout == "gptq":
        zero = replace(zero, bias=1, may_be_overwritten="gptqmodel" not in str(config.values.get("meta")))
    if config.get("sym", bool, False):
        problem = f"holds zero points other than {2 ** (layer.bits - 1)}"
        zero = replace(zero, ruled_out=f"{problem}, which the config (sym true, {why}) rules out")
    return replace(layer, zero=zero)


def _gptq(config: Section) -> LayerFormat:
    layout = config.choice(key := config.spelling(*_LAYOUT), ["gptq", "gptq_v2"], "gptq")
    return gptq_layer(config, layout, f"{key} {layout}")


def awq_layer(config: Section) -> LayerFormat:
    config.choice(config.spelling(*_LAYOUT), ["gemm"], "gemm")
    codes = Stored("qweight", ("int32",), "kn", packed="n", fields=(0, 4, 1, 5, 2, 6, 3, 7))
    return _integers(
        config, codes, replace(_GROUPS, ruled_out="holds an activation order, which AWQ does not have"), [4]
    )


def _inverse_fp8(config: Section) -> LayerFormat:
    """For weights only. It has the same `quant_method` and tensors as `Fp8`, but its scales divide."""
    default = "block" if "weight_block_size" in config else "row"
    method = config.choice("weight_scale_method", ["tensor", "row", "block"], default)
    block = {"tensor": (0, 0), "row": (1, 0)}.get(method) or config.block("weight_block_size")
    scale = Stored("weight_scale_inv", is_inverse=True)
    return LayerFormat(CODES, scale, scaled(E4M3, block), why=f"weight_scale_method {method}")


class _Overridable(CheckpointFormat):
    """`dynamic` gives other settings to the layers that match a pattern. The first match counts."""

    def __init__(self, keys: Keys, describe: Callable[[Section], LayerFormat], config: Section) -> None:
        def checked(settings: Section) -> LayerFormat:
            keys.check(settings)
            return describe(config | settings)

        self._default = checked(config)
        self.codes = (self._default.codes.name,)
        self._patterns = config.section("dynamic") if "dynamic" in config else replace(config, values={})
        # "-:" names layers that stay unquantized, which their tensors show.
        patterns = [key for key in self._patterns.values if key[:2] != "-:"]
        self._layers = {key: deferred(partial(checked, self._patterns.section(key))) for key in patterns}

    def layer(self, site: Site) -> LayerFormat:
        for name, (pattern, layer) in product(site.names, self._layers.items()):
            if self._patterns.matches(pattern, pattern.removeprefix("+:"), name):
                return layer()
        return self._default


gptq = partial(_Overridable, _GPTQ, _gptq)
awq = partial(_Overridable, _AWQ, awq_layer)
inverse_fp8 = partial(_Overridable, _FP8, _inverse_fp8)
