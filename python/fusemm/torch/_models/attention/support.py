"""What a model's attention classes do with their mask and their cache. No flag tells, so we read their code."""

import ast
import inspect
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import transformers
from torch import nn
from transformers.masking_utils import create_causal_mask

from ..analysis.reading import Unproven, definition_of, digest_of
from ..fusion import own_class

NAME = "fusemm"
CACHE = "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"
"""The keyword under which this release of transformers hands on a cache."""
_NEEDS_SDPA = re.compile(r"""["']sdpa["']|\battention_mask(\[|\.[a-z])""")
"""Sparse attention edits the mask, which for us may be a count, and may do so only under the name "sdpa"."""
_BEYOND_SDPA = re.compile(r"""\b(softcap|s_aux)=|\A(?!.*["']sdpa["']).*\battention_mask\[""", re.DOTALL)
"""What transformers' SDPA drops: a cap on the scores, sinks, and causality in a class that makes its own mask from a
part of the causal one, unaware that SDPA may be given none."""
_ONLY_EAGER = ("gpt_oss", "gemma2", "vaultgemma")
"""Model types that may default to eager attention only because SDPA has no sinks, or no cap on the scores."""
_COMPATIBLE = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
"""They hand their mask on untouched, though their classes do not claim to take other implementations."""


def choose_implementation(model: Any) -> None:
    """Ours stands in for the default, so a model or a tower that was given another implementation keeps that one."""
    sources = [_attention_source(kind) for kind in {type(module) for module in model.modules()}]
    takes_any_mask = not any(source is None or _NEEDS_SDPA.search(source) for source in sources)
    is_beyond_sdpa = any(source and _BEYOND_SDPA.search(source) for source in sources)
    # `set_attn_implementation` would change every tower, and pass over a part that has a copy of the config.
    for config in _configs(model):
        may_be_eager = config.model_type in _ONLY_EAGER and not model._supports_sdpa and not config.output_attentions
        if config._attn_implementation not in (("sdpa", "eager") if may_be_eager else ("sdpa",)):
            continue
        if takes_any_mask and (model.is_backend_compatible() or config.model_type in _COMPATIBLE):
            config._attn_implementation_internal = NAME
        elif is_beyond_sdpa:
            config._attn_implementation_internal = "eager"


def _configs(model: nn.Module) -> list[Any]:
    """Those of its modules, but for parts whose attention does not go through the registry."""
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    fixed = {id(part.config) for part in parts if not part._can_set_attn_implementation()}
    configs = [getattr(module, "config", None) for module in model.modules()]
    return [
        config for config in configs if isinstance(config, transformers.PreTrainedConfig) and id(config) not in fixed
    ]


def _calls_registry(kind: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _attention_source(kind: type[nn.Module]) -> str | None:
    """Empty for a module that calls no attention function, and None where it cannot be had."""
    try:
        return inspect.getsource(kind) if _calls_registry(kind) else ""
    except OSError:
        return None


def attention_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if _calls_registry(type(module)) and hasattr(module, "config")]


def is_ours(module: Any) -> bool:
    return bool(module.config._attn_implementation == NAME)


def is_known(function: object, digests: Collection[str]) -> bool:
    try:
        return digest_of(function) in digests
    except Unproven:
        return False


class CacheUse(NamedTuple):
    """Of a `forward` that does nothing with its cache but call `update` once."""

    is_direct: bool
    """What that returns goes to the attention function, and nowhere else."""


def cache_use(module: nn.Module) -> CacheUse | None:
    try:
        definition = definition_of(inspect.unwrap(own_class(module).forward))
    except Unproven:
        return None
    parents = {child: node for node in ast.walk(definition) for child in ast.iter_child_nodes(node)}

    def mentions(*names: str) -> Iterator[ast.Name]:
        return (node for node in parents if isinstance(node, ast.Name) and node.id in names)

    uses = [parents[name] for name in mentions(CACHE, "layer_past")]
    match [use for use in uses if not ast.unparse(use).endswith((" is None", " is not None"))]:
        case [ast.Attribute(attr="update") as update]:
            statement = parents[parents[update]]
        case _:
            return None
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=[ast.Name(id=key), ast.Name(id=value)])], end_lineno=int(line)):
            later = {parents[name] for name in mentions(key, value) if name.lineno > line}
            call = rf"attention_interface\(self, \w+, {key}, {value}, "
            return CacheUse(len(later) == 1 and re.match(call, ast.unparse(later.pop())) is not None)
    return CacheUse(is_direct=False)
