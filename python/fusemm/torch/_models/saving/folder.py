"""What the files in a model's folder are, by their names."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from ...._formats.config import Section
from ...._formats.methods import SIDE_FILES
from ..loading.files import INDEX

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
TEMPLATES = "additional_chat_templates"
"""A subfolder, with the chat templates that have names."""
SERVING = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json", "tekken.json"),
    *("*vocab*.json", "vocab*.txt", "merges.txt", "bpe.codes", "*.spm", "*.tiktoken"),
    *("tokenizer.model", "tokenizer.model.v?", "tiktoken.model", "*piece*.model", "spm*.model"),
    *("*processor_config.json", "chat_template.json", "*.jinja", GENERATION_CONFIG),
)
"""What a server needs beside the config and the weights. Only known names, so that no code or pickle is among them."""
LICENCES = tuple(
    spell(name) + ending
    for name in ("licen[cs]e", "notice", "copying", "use_policy")
    for spell in (str.upper, str.capitalize, str.lower)
    for ending in ("", "*.txt", "*.md", "*.pdf", "[-_]*[A-Z0-9]")
)
_WEIGHTS = re.compile(r"(model(-\d+(-of-\d+)?)?|gptq_model.*)\.safetensors")


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    files = filter(Path.is_file, folder.glob("[!.]*"))
    return sorted(file for file in files if any(fnmatchcase(file.name, pattern) for pattern in patterns))


def outdated_files(folder: Path) -> set[str]:
    """Those of the model that is there, which a reader would take in place of the new ones, or beside them."""
    names = {INDEX, *SIDE_FILES, "hf_quant_config.json"}
    names |= {file.name for file in folder.glob("*") if _WEIGHTS.fullmatch(file.name)}
    with suppress(OSError, ValueError):
        shards = Section.of_file(folder / INDEX).section("weight_map").values.values()
        names |= {shard for shard in map(str, shards) if shard.endswith(".safetensors")}
    return names
