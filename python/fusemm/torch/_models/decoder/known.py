"""Recognizes the parts of a decoder by their code, whatever their classes are called.

A layer's code handles caches and registries, which tracing cannot follow. So each function below is known by its
digest, and tests/python/test_model_layers.py holds it against its fused form. Code that differs in any way, as it may
in a later transformers, is not fused. `digest_of` gives the entry for a function that has been checked.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from transformers import cache_utils

from ..analysis.reading import (
    Guards,
    Known,
    Path,
    Reader,
    Unproven,
    digest_of,
    follow,
    has_usual_call,
    home_of,
    undecorated,
)
from ..attention.caches import DIGESTS
from ..fusion import own_class
from ..layers import QuantizedLinear, matmul_of


class _Layer(NamedTuple):
    """The names of its norms, by the arguments of `feed_forward` that they become."""

    norm: str
    output_norm: str | None = None
    down_norm: str | None = None


class _Attention(NamedTuple):
    options: dict[str, Path]
    """Where it finds the further keywords of the attention function."""
    has_head_norms: bool = False


class _Norm(NamedTuple):
    eps: str
    """The attribute's name."""
    offset: float
    methods: dict[str, str]
    """The digests of those that `forward` calls."""


_PRE_NORM = _Layer("post_attention_layernorm")
_WINDOW: dict[str, Path] = {"sliding_window": ("", "sliding_window")}

_LAYERS = {
    "247d99314f80": _PRE_NORM,  # Llama, Mistral, Qwen, Gemma
    "cdd5f5beb373": _PRE_NORM,  # Mixtral
    "885b587f00ad": _Layer(  # Gemma 2 and 3
        "pre_feedforward_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"
    ),
}
_ATTENTIONS = {
    "39d357598cb6": _Attention({}),  # Llama, Gemma
    "3c4007d21bf1": _Attention({"sliding_window": ("", "config", "sliding_window")}),  # Mistral, Mixtral
    "39996a938e6f": _Attention(_WINDOW),  # Qwen2
    "39645798d810": _Attention(_WINDOW, has_head_norms=True),  # Qwen3
    "b3b156a16f43": _Attention(_WINDOW | {"softcap": ("", "attn_logit_softcapping")}),  # Gemma 2
    "073b446d90fb": _Attention(_WINDOW, has_head_norms=True),  # Gemma 3
}
_GIVING_KEYWORDS = {
    "797756e262bb": "39d357598cb6",
    "dd9c0c4f548b": "3c4007d21bf1",
    "bff8eab7c138": "39996a938e6f",
    "3674151569ce": "39645798d810",
    "31cf1cb9a5b6": "b3b156a16f43",
    "63ba687e4fe9": "073b446d90fb",
}
"""Each is one of those above, but for giving the cache's `update` its keywords, which that may change."""
_NORMS = {
    "fab1e0f740c4": _Norm("variance_epsilon", 0.0, {}),
    "6949d8d4bb18": _Norm("eps", 1.0, {"_norm": "a1569832b0f4"}),
}
_ROPE = {"apply_rotary_pos_emb": "1de4d02fa5ea", "rotate_half": "66ac044db660"}
"""By halves, over the whole head."""
_FUNCTIONS_AS_MODULES = ("f5a32dc050c0", "10c620bfe98e")
"""Where the package "kernels" is installed, a function that it could replace is a module that calls its `func`."""
_ROTARY_EMBEDDINGS = ("414b77af26de", "51ddb1430ff3", "302d4986b1c0", "36abdb78e03e", "99d83474c476")
"""They give the same angles to both halves of a head."""
_STACKS = (
    "6b3c57e66ca0",  # Llama
    "caa8445b2999",  # Mistral
    "47f97298ee75",  # Qwen2 and 3
    "064b5e0ba264",  # Gemma
    "ac16c2776f30",  # Gemma 2
    *("54197a1e4262", "a31492bca74b"),  # Gemma 3
    "e83b78915529",  # Mixtral, Qwen3-MoE
    "5e0003e2b04f",  # Qwen2-MoE
    *("a6472b5f6d18", "7dcec92409f7", "0226f037d918"),  # GLM-4.5, dots1, Step 3.7
)
"""They call each of `layers` once, and from the first on, nothing else sees the cache."""
_DECORATORS = (
    "torch.utils._contextlib",
    "transformers.modeling_rope_utils",
    "transformers.utils.generic",
    "transformers.utils.output_capturing",
)


@dataclass(frozen=True)
class NormForm:
    name: str
    eps: str
    offset: float


@dataclass(frozen=True)
class LayerForm:
    """Its norms are named as in `project_qkv` and `feed_forward`. Those of the heads are children of `self_attn`."""

    input_norm: NormForm
    q_norm: NormForm | None
    k_norm: NormForm | None
    output_norm: NormForm | None
    norm: NormForm
    down_norm: NormForm | None
    attention: Callable[..., Any]
    """The `forward` of `self_attn`."""
    home: str
    """The Python module in which that looks up the attention function."""
    options: dict[str, Path]
    gives_keywords: bool
    """To the cache's `update`."""
    guards: Guards


def _digest(function: Any, known: Collection[str], name: str) -> str:
    try:
        digest = digest_of(function) if callable(function) else ""
    except Unproven:
        digest = ""
    if digest not in known:
        raise Unproven(f"the code of {name} is not one that fusemm knows")
    return digest


def forward_of(module: Any, known: Collection[str], name: str) -> str:
    if not isinstance(module, nn.Module) or not has_usual_call(module):
        raise Unproven(f"{name} is not a plain module")
    return _digest(own_class(module).forward, known, f"{name}, a {type(module).__name__},")


class _LayerReader(Reader):
    def norm(self, *names: str) -> NormForm:
        path = ("", *names)
        norm = follow(self.root.value, path)
        code = _NORMS[forward_of(norm, _NORMS, ".".join(names))]
        self.guards.forwards.append((path, type(norm).forward))
        for name, digest in code.methods.items():
            method = (*path, name, "__func__")
            _digest(self.constant(Known(follow(self.root.value, method), method)), [digest], ".".join((*names, name)))
        return NormForm(names[-1], code.eps, code.offset)

    def functions(self, caller: Any, digests: Mapping[str, str]) -> None:
        """Each is a global that the one before it calls."""
        for name, digest in digests.items():
            path = home_of(caller), name
            caller = caller.__globals__.get(name)
            if isinstance(caller, nn.Module):
                forward_of(caller, _FUNCTIONS_AS_MODULES, name)
                self.guards.forwards.append((path, type(caller).forward))
                caller = inspect.getclosurevars(type(caller).forward).nonlocals.get("func")
            else:
                self.constant(Known(caller, path))
            _digest(caller, [digest], name)


def layer_form(layer: Any) -> LayerForm:
    """Or `Unproven`, with the reason."""
    code = _LAYERS[_digest(own_class(layer).forward, _LAYERS, type(layer).__name__)]
    attention, reader = follow(layer, ("", "self_attn")), _LayerReader(layer)
    digest = forward_of(attention, {*_ATTENTIONS, *_GIVING_KEYWORDS}, "self_attn")
    options, has_head_norms = _ATTENTIONS[_GIVING_KEYWORDS.get(digest, digest)]
    forward, names = undecorated(own_class(attention).forward), ("q_proj", "k_proj", "v_proj")
    if not home_of(forward).startswith("transformers.models."):  # Elsewhere, its globals may mean anything.
        raise Unproven(f"self_attn, a {type(attention).__name__}, is not a class of transformers")
    reader.functions(forward, _ROPE)
    if matmul_of([getattr(attention, name, None) for name in names]) is None:
        raise Unproven("q_proj, k_proj and v_proj are not one quantized matmul")
    reader.guards.forwards += [(("", "self_attn", name), QuantizedLinear.forward) for name in names]
    return LayerForm(
        input_norm=reader.norm("input_layernorm"),
        q_norm=reader.norm("self_attn", "q_norm") if has_head_norms else None,
        k_norm=reader.norm("self_attn", "k_norm") if has_head_norms else None,
        output_norm=reader.norm(code.output_norm) if code.output_norm else None,
        norm=reader.norm(code.norm),
        down_norm=reader.norm(code.down_norm) if code.down_norm else None,
        attention=own_class(attention).forward,
        home=home_of(forward),
        options=options,
        gives_keywords=digest in _GIVING_KEYWORDS,
        guards=reader.guards,
    )


def _is_known(function: Any, known: Collection[str]) -> bool:
    """Under the decorators that transformers gives it."""
    try:
        _digest(undecorated(function, _DECORATORS), known, "")
    except Unproven:
        return False
    return True


def is_rotary_embedding(module: nn.Module) -> bool:
    return _is_known(own_class(module).forward, _ROTARY_EMBEDDINGS)


def stack_guards(module: nn.Module) -> Guards | None:
    """For the model that calls the layers: on the code with which a static cache appends. None if either is unknown."""
    kinds = cache_utils.StaticCache, cache_utils.StaticLayer
    paths: dict[Path, Collection[str]] = {
        (cache_utils.__name__, kind.__name__, "update"): DIGESTS[kind] for kind in kinds
    }
    updates = [(path, follow(module, path)) for path in paths]
    is_known = _is_known(own_class(module).forward, _STACKS)
    return Guards(updates) if is_known and all(_is_known(update, paths[path]) for path, update in updates) else None
