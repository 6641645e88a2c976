"""The settings and tensors that each format's writers give, and what the loader does with them. It refuses the rest.

The lists follow the sources of GPTQModel 7.7, AutoGPTQ, optimum 2.3, AutoRound 0.5, AutoAWQ 0.2.9, AutoFP8,
compressed-tensors 0.5 and 0.21, and transformers 4.46 and 5.17.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

from .files import Section

_OFF = {"act_bits": (16, 32)}
"""Values that, like False, ask for no rounding."""


@dataclass(frozen=True)
class Keys:
    """Those of one object in a config."""

    followed: frozenset[str]
    """A reader acts on the value, or refuses it."""
    harmless: frozenset[str] = frozenset()
    """They tell how the weights were found or which kernel ran them, or repeat what the tensors show."""
    coarser: Mapping[str, str] = field(default_factory=dict)
    """They ask for a rounding that we leave out. The text says what we do instead."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Unless they are off. The text says why."""

    def check(self, config: Section) -> None:
        for key, value in config.values.items():
            if value in (None, {}, []) or key in self.followed or key in self.harmless:
                continue
            if key in self.coarser:
                if value and value not in _OFF.get(key, ()):
                    say_coarser(config.describe(key), self.coarser[key])
            elif key not in self.refused:
                raise config.error(key, "fusemm does not know this setting, which may change what the weights mean")
            elif value:
                raise config.error(key, self.refused[key])


def say_coarser(setting: str, instead: str) -> None:
    warnings.warn(f"{setting} asks for less precision than fusemm gives: {instead}", stacklevel=1)


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


PER_TOKEN = "each token gets a scale of its own"
UNROUNDED = "these activations are not rounded"
_CACHE = {"kv_cache_scheme": "the KV cache keeps the model's type"}

_SPARED_LAYERS = _names("lm_head modules_to_not_convert modules_to_convert modules_in_block_to_quantize ignored_layers")
_TRANSFORMERS = _names("""
    batch_size block_name_to_quantize cache_block_outputs dataset disable_exllama do_fuse exllama_config
    fuse_max_seq_len max_input_length model_seqlen module_name_preceding_first_block modules_to_fuse pad_token_id
    tokenizer use_cuda_fp16 use_exllama
""")
_GPTQMODEL = _names("""
    act_group_aware damp_auto_increment damp_percent fallback foem gptaq hessian meta model_file_base_name
    model_name_or_path mse smooth smoother static_groups true_sequential
""")
_AUTOROUND = _names("""
    act_data_type act_dynamic act_group_size act_sym
    amp autoround_version enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps
    iters low_gpu_mem_usage lr minmax_lr nsamples provider quant_block_list scale_dtype seqlen to_quant_block_names
    train_bs
""")
_SHARED = _names("quant_method method bits group_size format checkpoint_format pack_dtype dynamic")
_INT4 = _SHARED | _names("w_bit wbits q_group_size version backend data_type")
_INT4_HARMLESS = _SPARED_LAYERS | _TRANSFORMERS | _GPTQMODEL | _AUTOROUND
_ACTIVATIONS = {"activation": UNROUNDED, "act_bits": UNROUNDED}
_GPTQMODEL_REFUSED = {
    "rotation": "fusemm applies no Hadamard transform to activations",
    "adapter": "fusemm applies no low-rank correction to a layer",
    "is_marlin_format": "fusemm does not read Marlin's layout",
}

GPTQ = Keys(_INT4 | {"sym", "desc_act"}, _INT4_HARMLESS, _ACTIVATIONS, _GPTQMODEL_REFUSED)
AWQ = Keys(_INT4, _INT4_HARMLESS | {"sym", "desc_act", "zero_point"}, _ACTIVATIONS, _GPTQMODEL_REFUSED)
INVERSE_FP8 = Keys(
    _SHARED | _names("fmt sym weight_scale_method weight_scale_semantics weight_block_size"),
    _SPARED_LAYERS | _GPTQMODEL | {"desc_act"},
    _ACTIVATIONS,
    _GPTQMODEL_REFUSED,
)
FP8 = Keys(
    _names("quant_method fmt activation_scheme weight_block_size weight_per_tensor scale_fmt dequantize"),
    _SPARED_LAYERS | {"packed_modules_mapping"},
    _CACHE | {"act_per_tensor": PER_TOKEN},
)
COMPRESSED = Keys(
    _names("quant_method format config_groups ignore sparsity_config"),
    _names("version quantization_status global_compression_ratio run_compressed dequantize use_optimized_inference"),
    _CACHE,
    {
        "transform_config": "fusemm applies no transforms to activations",
        "moe_sparsity_config": "fusemm builds each layer with all its experts",
    },
)
COMPRESSED_SPARSITY = Keys(
    _names("format"), _names("targets ignore global_sparsity sparsity_structure registry_requires_subclass")
)
COMPRESSED_GROUP = Keys(_names("targets format weights input_activations"), coarser={"output_activations": UNROUNDED})
COMPRESSED_ROUNDING = Keys(
    _names("type num_bits symmetric strategy group_size block_structure dynamic actorder scale_dtype"),
    _names("observer observer_kwargs zp_dtype"),
)
SAVED = Keys(_names("quant_method format version"))

COPIES_AGREE = (GPTQ.followed | INVERSE_FP8.followed | set(_GPTQMODEL_REFUSED)) - _names(
    "bits group_size desc_act sym backend"
)
"""In config.json and a tool's own file. Published copies differ on the rest, where a wrong value fits no tensor."""

# Patterns for the keys of tensors that have no place in the model.
COMPUTED = r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.(bias|causal_mask)|_float_tensor)$"
"""Buffers that transformers once saved."""
CACHE_SCALES = r"\.(q|k|v|kv|prob)_(scale|zero_point)$"
DRAFT_LAYERS = r"(^|\.)mtp(_\w+)?\."
ROUNDING_SCALES = r"\.((input|output|activation)_scale|output_zero_point)$"
"""In FP8 and compressed-tensors, a value is divided by these only to be rounded, and multiplied again."""
OTHER_PARTS = (
    r"\w*(vision|visual|audio|speech|image|projector|pooler)\w*"
    r"|(\w+_)?heads?|cls|seq_relationship|score|classifier"
)
"""The names of towers and heads, without which a class computes its own outputs all the same."""
