"""Finds the folder of a model that is to be quantized, and fetches from the hub only what that takes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub

from ...._formats.config import Section
from ...._formats.methods import settings_of
from ..loading.files import INDEX, Checkpoint, refuse_gguf
from ..loading.named import find_folder
from ..saving.folder import ADAPTER_CONFIG, CONFIG, LICENCES, SERVING


def _refuse_quantized(config: Section, keys: Iterable[str]) -> None:
    if (settings := settings_of(config, set(keys))) is not None:
        raise ValueError(f"{settings.file} says that the model is quantized already. Give the unquantized one")


def _fetch(name: str, folder: Path, hub: dict[str, Any]) -> None:
    """Repositories often hold the weights twice, so only those that the index lists are taken."""

    hub = hub | {"revision": folder.name}  # The folder is named for the commit, and the branch may move.

    def fetch(patterns: Iterable[str]) -> None:
        huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), **hub)

    listing = Section.of_file(folder / CONFIG).get("transformers_weights", str, INDEX)
    fetch([listing, *SERVING, *LICENCES])
    if listing.endswith(".json") and (folder / listing).exists():
        shards = map(str, Section.of_file(folder / listing).section("weight_map").values.values())
        fetch({shard for shard in shards if shard.endswith(".safetensors")})
    else:
        fetch(["model.safetensors"])


def open_unquantized(name: str, hub: dict[str, Any]) -> Checkpoint:
    """`hub` has the options of `snapshot_download`."""
    if (path := Path(name).expanduser()).is_file():
        refuse_gguf(name if path.suffix.lower() == ".gguf" else None)
        raise ValueError(f"{name} is a file. Give a folder with {CONFIG} and safetensors: fusemm reads no pickles")
    folder = find_folder(name, "", hub)
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(f"{folder / ADAPTER_CONFIG} describes an adapter. Merge it into its model, and save that")
    _refuse_quantized(Section.of_file(folder / CONFIG), ())  # Before the weights are fetched.
    if not path.is_dir():
        _fetch(name, folder, hub)
    checkpoint = Checkpoint(folder)
    _refuse_quantized(checkpoint.config, checkpoint)
    return checkpoint
