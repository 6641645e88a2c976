"""Reads a model's parameters from a checkpoint, in floating point, by transformers' rules for its class."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ...._formats.layer import FLOATS, CheckpointFormat
from ...._formats.saved import Saved
from ..._tensors.checks import is_finite
from ..._tensors.stored import dtype_name
from .files import Checkpoint
from .source import CheckpointSource
from .stacked import stacking_rules


def _renaming(model: Any, rules: Sequence[Any], *, is_ours: bool) -> Callable[[str], str]:
    """From the checkpoint's keys to those of transformers' present classes."""
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    own_keys = set(model.state_dict())
    roots, base_roots = ({key.partition(".")[0] for key in part.state_dict()} for part in (model, model.base_model))

    def fits(key: str) -> bool:
        """Quantized tensors stand beside a layer's weight, or under the name of the experts' parameter."""
        owner = key.rpartition(".")[0]
        return not own_keys.isdisjoint((key, owner, f"{owner}.weight"))

    def rename(stored_key: str) -> str:
        if is_ours and fits(stored_key):  # We save the classes' own names, which only a later transformers changes.
            return stored_key
        key = stored_key
        for renaming in renamings:
            key = renaming.rename_source_key(key)[0]
        # A pattern may match more than it is meant for.
        if (stored_key in own_keys and key not in own_keys) or (fits(stored_key) and not fits(key)):
            return stored_key
        if (root := key.partition(".")[0]) in roots:
            return key
        # The checkpoint is that of the base model, or of one that wraps this as its language model.
        prefix = f"{model.base_model_prefix}."
        return prefix + key if root in base_roots else key.removeprefix(prefix)

    return rename


class Reader:
    """It gives the checkpoint's tensors the model's names. `model` is on the meta device, with its weights tied."""

    def __init__(self, model: Any, checkpoint: Checkpoint, form: CheckpointFormat | None, rules: Sequence[Any]) -> None:
        checkpoint.rename(_renaming(model, rules, is_ours=isinstance(form, Saved)))
        self._model, self._checkpoint, self._format, self._tensors = model, checkpoint, form, checkpoint.tensors()
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)] or stacking_rules(model)
        self._quantized = None if form is None else CheckpointSource(checkpoint, form, torch.device("cpu"))
        self._classes = {name: type(module) for name, module in model.named_modules(remove_duplicate=False)}
        # A quantized layer counts as having a weight.
        codes = () if form is None else form.codes
        self._keys = {*checkpoint, *(f"{owner}.weight" for owner, name in map(_split, checkpoint) if name in codes)}
        state = model.state_dict(keep_vars=True)
        self._sources = self._find_sources(state)
        # Tied parameters are saved once, under any of their keys.
        saved = {like: key for key, like in state.items() if self._is_stored(key)}
        self._ties = {key: saved[like] for key, like in state.items() if like in saved and not self._is_stored(key)}
        self._tied_later = set(self._ties)

    def has_own(self, key: str) -> bool:
        """False if transformers will tie that parameter to another, or compute it, such as sinusoidal positions."""
        computed = [*self._model._keys_to_ignore_on_load_missing, *self._model._keys_to_ignore_on_save]
        return self._is_stored(key) or not (
            key in self._tied_later or any(re.search(pattern, key) for pattern in computed)
        )

    def is_rearranged(self, key: str) -> bool:
        return key in self._sources

    def keep_ties(self, keys: Collection[str]) -> None:
        """Those that transformers will still make. Any other parameter gets the values of its tied one."""
        self._tied_later = {key for key in self._ties if key in keys}

    def value(self, key: str, like: Tensor) -> Tensor:
        """On the host, in the type that it is stored in. It may be a view of the file."""
        key = self._ties.get(key, key)
        if key in self._sources:
            return self._converted(key, like)
        return self._read(key, tuple(like.shape), FLOATS if like.is_floating_point() else [dtype_name(like.dtype)])

    def finite_value(self, key: str, like: Tensor, device: torch.device) -> Tensor:
        """For a quantizer."""
        value = self.value(key, like).to(device).to(like.dtype)
        if not is_finite(value):
            key = self._ties.get(key, key)
            first = self._sources[key][0][0] if key in self._sources else key
            others = f", or another of those that make {key}," if key in self._sources else ""
            raise ValueError(f"{self._checkpoint.describe(first)}{others} holds NaN, or is infinite as {like.dtype}")
        return value

    def _is_stored(self, key: str) -> bool:
        return key in self._keys or key in self._sources

    def _find_sources(self, state: dict[str, Tensor]) -> dict[str, list[tuple[str, str, str]]]:
        """For what transformers joins, splits or rearranges: each stored key, with its first target and its pattern."""
        sources = defaultdict(list)
        for key in sorted(self._keys, key=dot_natural_key) if self._converters else ():
            first, pattern = rename_source_key(key, [], self._converters, self._model.base_model_prefix, state)
            if pattern is None or first not in state or (key in state and isinstance(self._format, Saved)):
                continue
            targets = self._converter(pattern).target_patterns
            for target in targets:
                sources[first.replace(targets[0], target)].append((key, first, pattern))
        return dict(sources)

    def _converter(self, pattern: str) -> Any:
        return next(rule for rule in reversed(self._converters) if pattern in rule.source_patterns)

    def _converted(self, key: str, like: Tensor) -> Tensor:
        source, first, pattern = self._sources[key][0]
        rule = copy.deepcopy(self._converter(pattern))
        for name, _, pattern in self._sources[key]:
            rule.add_tensor(first, name, pattern, self._read(name, None, FLOATS))
        origin = f"{self._checkpoint.describe(source)} is one of {len(self._sources[key])} that make {key}"
        try:
            values = rule.convert(first, model=self._model, config=self._model.config)[key]
        except (RuntimeError, ValueError, LookupError) as error:
            raise ValueError(f"{origin}, but they do not fit together: {error}") from error
        value: Tensor = values[0] if isinstance(values, list) else values
        if value.shape != like.shape:
            raise ValueError(
                f"{origin}, with the shape {list(value.shape)}, but the config calls for {list(like.shape)}"
            )
        return value

    def _read(self, key: str, shape: tuple[int, ...] | None, dtypes: Sequence[str]) -> Tensor:
        owner, name = _split(key)
        is_matrix = name == "weight" and (shape is None or len(shape) == 2)
        if is_matrix and self._quantized is not None and self._quantized.is_quantized(owner):
            return self._quantized.dequantized(owner, shape, self._classes.get(owner, nn.Module))
        return self._tensors.read(key, dtypes, shape)


def _split(key: str) -> tuple[str, str]:
    owner, _, name = key.rpartition(".")
    return owner, name
