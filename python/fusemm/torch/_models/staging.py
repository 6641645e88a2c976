"""Changes several files of a folder together, or none of them."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def staged(folder: Path, outdated: Collection[str], keystone: str) -> Iterator[Path]:
    """Gives an empty folder. If the block ends well, its files move to `folder`, and the `outdated` there go.

    `keystone` is a file without which readers refuse the folder. It is away while the others move, so that not even a
    killed process leaves a mixture that loads.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the folder, since a rename cannot leave a file system.
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = work / "new", work / "old"
    is_done = False
    try:
        new.mkdir()
        old.mkdir()
        yield new
        _exchange(folder, new, old, outdated, keystone)
        is_done = True
    finally:
        # Files that could not be put back are the only copy.
        if is_done or not any(old.glob("*")):
            shutil.rmtree(work, ignore_errors=True)
        with suppress(OSError):
            for path in () if is_done else made:
                path.rmdir()


def _exchange(folder: Path, new: Path, old: Path, outdated: Collection[str], keystone: str) -> None:
    arriving = sorted(os.listdir(new), key=lambda name: name == keystone)
    leaving = sorted({*arriving, *outdated} & {*os.listdir(folder)}, key=lambda name: name != keystone)
    for name in leaving:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, but the save needs that name for a file")
    for name in arriving:
        _flush(new / name)

    moves = [(folder / name, old / name) for name in leaving] + [(new / name, folder / name) for name in arriving]
    try:
        for source, target in moves:
            source.replace(target)
        _flush(folder)
    except BaseException:
        # The files tell which moves were made. A count would be one short after an interrupt at the wrong moment.
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.replace(source)
        raise


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
