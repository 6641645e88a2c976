"""Rounds a checkpoint layer by layer, and writes the folder that `save_pretrained` would, ready to serve."""

import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from transformers.utils.hub import convert_file_size_to_int

from ...._formats import saved
from ..loading.config import FusemmConfig
from ..loading.files import Checkpoint
from ..loading.named import generation_config
from ..saving.compressed import Contents, Inexpressible, compress
from ..saving.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    LICENCES,
    SERVING,
    TEMPLATES,
    matching,
    outdated_files,
)
from ..saving.shards import Shards
from ..saving.staging import staged
from .fetching import open_unquantized
from .original import Original
from .progress import progress
from .spool import Spool


class Report(NamedTuple):
    layers: int
    format: str
    bytes_before: int
    bytes_after: int


def _shard_limit(size: str) -> int:
    try:
        limit = int(size) if size.isdigit() else convert_file_size_to_int(size.upper())
    except ValueError:
        limit = 0
    if limit <= 0:
        raise ValueError(f"--max-shard-size is {size!r}, but must be a size such as 500MB or 2GiB")
    return limit


def _device_named(name: str) -> torch.device:
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if name not in (names := ["auto", "cpu", *["cuda"] * bool(gpus), *gpus]):
        raise ValueError(f"--device is {name!r}, but this machine offers only {', '.join(names)}")
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)


def _check_output(output: Path, checkpoint: Checkpoint) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise NotADirectoryError(f"{output} is a file, but --output must be a folder")
    # The model's files may be links into the output.
    homes = {checkpoint.folder, *(file.resolve().parent for file in checkpoint.folder.iterdir() if file.exists())}
    if any(map(output.samefile, homes)):
        raise ValueError(f"writing {output} would destroy the model in {checkpoint.folder}. Name another folder")
    if (output / ADAPTER_CONFIG).exists():
        raise ValueError(f"{output / ADAPTER_CONFIG} would add an adapter to the model. Name another folder")


def _stage_other_files(source: Path, output: Path, stack: ExitStack) -> Path:
    """Gives the stage for the rest. An earlier model's tokenizer or template would be taken for this one's."""

    def stage(folder: str, outdated: set[str], patterns: tuple[str, ...]) -> Path:
        outdated |= {file.name for file in matching(output / folder, SERVING)}
        new = stack.enter_context(staged(output / folder, outdated, CONFIG))
        for file in matching(source / folder, patterns):
            shutil.copyfile(file, new / file.name)
        return new

    if (source / TEMPLATES).is_dir() or (output / TEMPLATES).is_dir():
        stage(TEMPLATES, set(), SERVING)
    return stage("", outdated_files(output), SERVING + LICENCES)


def _round(original: Original, spool: Spool, is_shown: bool) -> None:
    sizes = {name: sum(each.numel() for each in module.parameters()) for name, module in original.modules().items()}
    with progress("Quantizing", sum(sizes.values()), is_shown=is_shown) as advance:
        for name, size in sizes.items():
            spool.put(original.rounded(name))
            advance(size)
    original.check_all_read()


def _contents(original: Original, spool: Spool) -> Contents:
    try:
        layers = {name: partial(spool.params, name) for name in spool.shapes}
        return compress(original.model, layers, original.others, is_original=True)
    except Inexpressible as cause:
        cause.warn()
    states = {name: partial(spool.state, name) for name in spool.shapes}
    return Contents({key: key for key in original.others}, {**states}, saved.CONFIG)


def _write(contents: Contents, original: Original, spool: Spool, shards: Shards, is_shown: bool) -> list[Path]:
    sizes = {key: like.numel() for key, like in original.others.items()}
    sizes |= {name: shape.numel() for name, shape in spool.shapes.items()}
    with progress("Writing", sum(sizes.values()), is_shown=is_shown) as advance:
        for key, stored in contents.keys.items():
            shards.add({stored: original.other(key)})
            advance(sizes[key])
        for name, make in contents.layers.items():
            shards.add(make())
            spool.drop(name)  # So that the disk need not hold the model twice.
            advance(sizes[name])
        return shards.finish()


def quantize_checkpoint(
    name: str,
    output: Path,
    options: FusemmConfig,
    *,
    dtype: str = "auto",
    device: str = "auto",
    max_shard_size: str = "1GB",
    **hub: Any,
) -> Report:
    """The arguments are the command's, and `hub` has those of `snapshot_download`."""
    limit, place = _shard_limit(max_shard_size), _device_named(device)
    with ExitStack() as stack:
        if not (options.progress and sys.stderr.isatty()) and not are_progress_bars_disabled():  # Those of the hub.
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        checkpoint = open_unquantized(name, hub)
        _check_output(output, checkpoint)
        original = Original(checkpoint, options, None if dtype == "auto" else getattr(torch, dtype), place)
        model, stage = original.model, _stage_other_files(checkpoint.folder, output, stack)
        if model.can_generate():
            generation = generation_config(checkpoint.config)  # It refuses a file that could not be loaded.
            if not (stage / GENERATION_CONFIG).exists():
                generation.to_json_file(stage / GENERATION_CONFIG)

        spool = Spool(stage, place)
        _round(original, spool, options.progress)
        contents = _contents(original, spool)
        files = _write(contents, original, spool, Shards(stage, limit), options.progress)
        vars(model.config).pop("transformers_weights", None)
        model.config.architectures = [type(model).__name__]
        model.config.quantization_config = contents.quantization_config
        model.config.save_pretrained(stage)
        before, after = (sum(file.stat().st_size for file in each) for each in (checkpoint.files(), files))
    return Report(len(spool.shapes), contents.quantization_config.get("quant_method", "fusemm"), before, after)
