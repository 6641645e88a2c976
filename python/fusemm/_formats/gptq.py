"""The formats that GPTQModel writes, among other tools: GPTQ, AWQ, and FP8 with scales that divide.

The keys follow the sources of GPTQModel 7.7, AutoGPTQ, optimum 2.3, AutoRound 0.5, AutoAWQ 0.2.9, and transformers 4.46
and 5.17.
"""

from dataclasses import replace
from functools import partial
from itertools import product

from .config import SPARED_LAYERS, UNROUNDED, Keys, Section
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
_AUTOROUND = """
    act_data_type act_dynamic act_group_size act_sym
    amp autoround_version enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps
    iters low_gpu_mem_usage lr minmax_lr nsamples provider quant_block_list scale_dtype seqlen to_quant_block_names
    train_bs
"""
_SHARED = "quant_method method bits group_size format checkpoint_format pack_dtype dynamic"
_INT = f"{_SHARED} w_bit wbits q_group_size version backend"
_INT_HARMLESS = SPARED_LAYERS + _TRANSFORMERS + _GPTQMODEL + _AUTOROUND
_INT_ONLY = {"data_type": ["int", "int_sym", "int_asym"]}
_REFUSED = {
    "rotation": "fusemm applies no Hadamard transform to activations",
    "adapter": "fusemm applies no low-rank correction to a layer",
    "is_marlin_format": "fusemm does not read Marlin's layout",
}
_keys = partial(Keys, coarser={"activation": UNROUNDED, "act_bits": UNROUNDED}, refused=_REFUSED)

_SCALES = Stored("scales", axes="kn")
_GROUPS = Stored("g_idx", ("int32", "int64"), "k")


class _Overridable(CheckpointFormat):
    """`dynamic` gives other settings to the layers that match a pattern. The first match counts."""

    keys: Keys

    def __init__(self, config: Section) -> None:
        self._config = config
        self._patterns = config.section("dynamic") if "dynamic" in config else replace(config, values={})
        # "-:" names layers that stay unquantized, which their tensors show.
        self._overrides = {key: self._patterns.section(key) for key in self._patterns.values if key[:2] != "-:"}
        for settings in config, *self._overrides.values():
            self._check(config | settings)
            self.keys.check(settings)

    def _check(self, config: Section) -> None:
        """For the settings that have several names."""

    def _settings(self, site: Site) -> Section:
        for name, (pattern, override) in product(site.names, self._overrides.items()):
            if self._patterns.matches(pattern, pattern.removeprefix("+:"), name):
                return self._config | override
        return self._config


class _Integer(_Overridable):
    codes = ("qweight",)
    layouts: tuple[str, ...]

    def _check(self, config: Section) -> None:
        _bits(config)
        if config.says("backend", "llm-awq"):
            raise config.error("backend", "fusemm does not read that layout")
        config.choice(_layout_key(config), self.layouts, self.layouts[0])


def _bits(config: Section) -> int:
    return int(config.choice(config.spelling("bits", "w_bit", "wbits"), [4]))


def _layout_key(config: Section) -> str:
    return config.spelling("checkpoint_format", "format", "version")


def _integer_layer(config: Section, codes: Stored, zero: Stored, groups: Stored | None) -> LayerFormat:
    bits, size = _bits(config), config.group_size(config.spelling("group_size", "q_group_size"))
    weight = scaled(f"u{bits}", (1, size), zero=f"u{bits}")
    return LayerFormat(codes, _SCALES, weight, zero, groups, why=f"bits {bits}, group_size {size or -1}")


class Gptq(_Integer):
    keys = _keys(f"{_INT} sym desc_act", _INT_HARMLESS, _INT_ONLY)
    layouts = "gptq", "gptq_v2"

    def layer(self, site: Site) -> LayerFormat:
        config = self._settings(site)
        codes = Stored("qweight", (config.choice("pack_dtype", WORDS, "int32"),), "kn", packed="k")
        zero, layout = (
            replace(codes, name="qzeros", packed="n"),
            config.choice(_layout_key(config), self.layouts, "gptq"),
        )
        if layout == "gptq":
            zero = replace(zero, bias=1, may_be_overwritten="gptqmodel" not in str(self._config.values.get("meta")))
        if config.get("sym", bool, False):
            claim, middle = f"sym true, {_layout_key(config)} {layout}", 2 ** (_bits(config) - 1)
            zero = replace(
                zero, ruled_out=f"holds zero points other than {middle}, which the config ({claim}) rules out"
            )
        has_order = "g_idx" in site.tensors or config.get("desc_act", bool, False)
        return _integer_layer(config, codes, zero, _GROUPS if has_order else None)


class Awq(_Integer):
    keys = _keys(_INT, f"{_INT_HARMLESS} sym desc_act zero_point", {**_INT_ONLY, "pack_dtype": ["int32"]})
    layouts = ("gemm",)

    def layer(self, site: Site) -> LayerFormat:
        codes = Stored("qweight", ("int32",), "kn", packed="n", fields=(0, 4, 1, 5, 2, 6, 3, 7))
        no_order = replace(_GROUPS, ruled_out="holds an activation order, which AWQ does not have")
        groups = no_order if "g_idx" in site.tensors else None
        return _integer_layer(self._settings(site), codes, replace(codes, name="qzeros"), groups)


class InverseFp8(_Overridable):
    """For weights only. It has the same `quant_method` and tensors as `Fp8`, but its scales divide."""

    keys = _keys(
        f"{_SHARED} weight_scale_method weight_block_size",
        f"{SPARED_LAYERS} {_GPTQMODEL} desc_act",
        {key: [*E4M3_NAMES, "fp8"] for key in ("format", "checkpoint_format", "fmt")}
        | {"bits": [8], "group_size": [-1], "sym": [True], "weight_scale_semantics": ["inverse"]},
    )

    def layer(self, site: Site) -> LayerFormat:
        config = self._settings(site)
        default = "block" if "weight_block_size" in config else "row"
        method = config.choice("weight_scale_method", ["tensor", "row", "block"], default)
        block = {"tensor": (0, 0), "row": (1, 0)}.get(method) or config.block("weight_block_size")
        scale = Stored("weight_scale_inv", is_inverse=True)
        return LayerFormat(CODES, scale, scaled(E4M3, block), why=f"weight_scale_method {method}")


COPIES_AGREE = {
    key for keys in (Gptq.keys, InverseFp8.keys) for key in (*keys.followed.split(), *keys.only, *keys.refused)
} - {"bits", "group_size", "desc_act", "sym", "backend"}
"""In config.json and a tool's own file. Published copies differ on the rest, where a wrong value fits no tensor."""
