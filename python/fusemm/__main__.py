"""The `fusemm` command, which the package carries as a program of its own."""

import os
import signal
import sys
from pathlib import Path

from . import _libraries


def main() -> None:
    program = Path(__file__).parent / "bin" / "fusemm"
    folders = [os.environ.get("FUSEMM_LIBRARY_PATH", ""), *_libraries.find()]
    # The interpreter ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    environment = {**os.environ, "FUSEMM_LIBRARY_PATH": ":".join(filter(None, folders))}
    os.execve(program, ["fusemm", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
