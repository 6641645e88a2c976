"""The `fusemm` command. `quantize` needs PyTorch, and all else is a program of its own, which the package carries."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from . import _libraries

_SCHEMES = "int4, mxfp4, nvfp4, int8, fp8-weights, fp8 or fp8-block"
"""Spelled out, since importing them would make the help wait for PyTorch."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def _named(text: str) -> str:
    """An unset variable in a script would else stand for the working directory."""
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _parse_quantize(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        "fusemm quantize", description="Quantizes a model layer by layer, and writes a folder that is ready to serve."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", type=_named, help="A folder, or a name on the Hugging Face hub")
    add("--scheme", metavar="S", required=True, help=_SCHEMES)
    add("--output", metavar="FOLDER", type=_named, required=True, help="A model that is there is replaced")
    add("--group-size", metavar="N", type=int, help="Columns that share a scale, or 0 for all. Default: the scheme's")
    add("--head", metavar="S", help="A scheme for the output head. Default: it stays unquantized")
    add("--skip", metavar="PATTERN", action="append", default=[], help="Leave these modules unquantized. Repeatable")
    add("--towers", action="store_true", help="Also quantize the towers for images or sound")
    add("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto", help="Of what stays unquantized")
    add("--device", metavar="auto|cpu|cuda[:N]", default="auto", help="Default: the GPU if there is one")
    add("--revision", metavar="NAME", help="A branch, a tag or a commit on the hub")
    add("--max-shard-size", metavar="SIZE", default="1GB", help="Of each file, and of its buffer. Default: 1GB")
    add("--quiet", action="store_true", help="Print only warnings and errors")
    return parser.parse_args(words)


def _quantize(given: argparse.Namespace) -> None:
    try:
        from .torch import _models

        kind = _models.config_class()
    except ImportError as error:
        cause = error.__cause__ or error
        raise ImportError(f'quantize needs PyTorch and transformers 5. Install "fusemm[models]": {cause}') from error
    from .torch._models.offline.job import quantize_checkpoint

    rounding = {key: getattr(given, key) for key in ("scheme", "group_size", "head", "skip", "towers")}
    others = {key: getattr(given, key) for key in ("dtype", "device", "max_shard_size", "revision")}
    output = Path(given.output).expanduser()
    report = quantize_checkpoint(given.model, output, kind(**rounding, progress=not given.quiet), **others)
    before, after = (tqdm.format_sizeof(size, "B") for size in (report.bytes_before, report.bytes_after))
    if not given.quiet:
        print(f"Wrote {output}: {report.layers} layers in {given.scheme}, as {report.format}, from {before} to {after}")


def _complain(message: object) -> None:
    tqdm.write(f"fusemm: {' '.join(str(message).split())}", file=sys.stderr)


def quantize(words: Sequence[str]) -> int:
    """Gives the exit status."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
        try:
            _quantize(_parse_quantize(words))
        except KeyboardInterrupt:
            _complain("interrupted")
            return 128 + signal.SIGINT
        except MemoryError:
            _complain("out of host memory")
            return 1
        except Exception as error:
            is_expected = isinstance(error, ValueError | OSError | ImportError)
            _complain(error if is_expected else f"{type(error).__name__}: {error}")
            return 1
    return 0


def main() -> None:
    if sys.argv[1:2] == ["quantize"]:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it too removes the unfinished files.
        sys.exit(quantize(sys.argv[2:]))
    program = Path(__file__).parent / "bin" / "fusemm"
    folders = [os.environ.get("FUSEMM_LIBRARY_PATH", ""), *_libraries.find()]
    # The interpreter ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    environment = {**os.environ, "FUSEMM_LIBRARY_PATH": ":".join(filter(None, folders))}
    os.execve(program, ["fusemm", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
