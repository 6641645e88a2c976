"""The plug-in's options, from `--additional-config '{"fusemm": {"scheme": "int4"}}'`."""

from typing import Any, NamedTuple

from .._formats.compressed_tensors import Scheme
from ..torch._ops.schemes import SCHEMES

_CHOICES: dict[str, dict[Any, Any]] = {"scheme": SCHEMES, "head": SCHEMES, "fuse": {True: True, False: False}}


class Options(NamedTuple):
    scheme: Scheme | None = None
    """To which a 16-bit checkpoint is rounded."""
    head: Scheme | None = None
    """To which the output head is rounded."""
    fuse: bool = True
    """Whether decoder layers and their attention run on fusemm, or only their matmuls."""


def options_of(config: Any) -> Options:
    given = config.additional_config.get("fusemm", {})
    problem = f"--additional-config has {given!r} for fusemm"
    if not isinstance(given, dict) or not given.keys() <= _CHOICES.keys():
        raise ValueError(f"{problem}, whose options are {', '.join(_CHOICES)}")
    for name, value in given.items():
        if value not in list(_CHOICES[name]):
            raise ValueError(f"{problem}, but {name} must be one of {', '.join(map(str, _CHOICES[name])).lower()}")
    return Options(**{name: _CHOICES[name][value] for name, value in given.items()})
