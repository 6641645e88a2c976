"""Changes several files of a folder together, or none of them, even if the process is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_WORK = ".saving-"
_NEW, _OLD, _MOVED, _CURRENT = "new", "old", "moved", "current"
"""In the work folder: the staged files, links to those they replace, files moved away, and a link to new or old."""
_UP = "../../"
"""From those to the target."""


@contextmanager
def staged(folder: Path, outdated: Collection[str], keystone: str) -> Iterator[Path]:
    """Gives an empty folder. If the block ends well, its files move to `folder`, and the `outdated` there go.

    `keystone` is a file without which readers refuse the folder.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the folder, since neither a rename nor a hard link can leave a file system.
    work = Path(tempfile.mkdtemp(prefix=_WORK, dir=folder))
    is_done = False
    try:
        with suppress(OSError):
            shutil.copymode(folder, work)  # Other users may have to read through it.
        for name in _NEW, _OLD, _MOVED:
            (work / name).mkdir()
        yield work / _NEW
        with _opened(folder) as descriptor:
            with suppress(OSError):  # Not every file system has locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            _replace_files(work, outdated, keystone)
        is_done = True
    finally:
        # Files that could not be put back are the only copy.
        if is_done or not (_links_into(work) or any((work / _MOVED).glob("*"))):
            shutil.rmtree(work, ignore_errors=True)
        with suppress(OSError):
            for path in () if is_done else made:
                path.rmdir()


def readable(folder: Path, keystone: str) -> Path:
    """`folder`, or the new files of a save that was killed there on a file system without links."""
    if (folder / keystone).exists():
        return folder
    saves = [file.parent.with_name(_NEW) for file in folder.glob(f"{_WORK}*/{_MOVED}/{keystone}")]
    return max(saves, key=os.path.getmtime, default=folder)


def _replace_files(work: Path, outdated: Collection[str], keystone: str) -> None:
    folder, new = work.parent, work / _NEW
    for killed in [link.parent for link in folder.glob(f"{_WORK}*/{_CURRENT}")]:
        _settle(killed)
        shutil.rmtree(killed, ignore_errors=True)

    arriving = sorted(os.listdir(new), key=lambda name: name == keystone)
    leaving = sorted({*arriving, *outdated} & {*os.listdir(folder)}, key=lambda name: name != keystone)
    for name in leaving:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, but the save needs that name for a file")
    _flush(*new.iterdir(), new)

    if keystone in leaving and _link_old(work, leaving):
        try:
            _switch(work, {*arriving, *leaving}, _NEW)
        except BaseException:
            _switch(work, {*arriving, *leaving}, _OLD)
            raise
        return
    if keystone in leaving:  # The staged files stay whole, for `readable`.
        (new := work / "copy").mkdir()
        _flush(*(shutil.copyfile(work / _NEW / name, new / name) for name in arriving))
    # The keystone is away while the others move, so that no mixture loads.
    away = [(folder / name, work / _MOVED / name) for name in leaving]
    _move(away + [(new / name, folder / name) for name in arriving], folder)


def _link_old(work: Path, names: Collection[str]) -> bool:
    """Whether the file system has both kinds of link."""
    try:
        for name in names:
            if (file := work.parent / name).is_symlink():
                os.symlink(os.path.join(_UP, os.readlink(file)), work / _OLD / name)
            else:
                os.link(file, work / _OLD / name)
        for file in (work / _NEW).iterdir():  # A trial, since all the old ones may be symbolic.
            os.link(file, work / file.name)
        os.symlink(_OLD, work / _CURRENT)
    except OSError:
        return False
    _flush(work / _OLD, work)
    return True


def _switch(work: Path, names: Collection[str], version: str) -> None:
    """A rename changes one name only. So all names are first led through one link, and that link is replaced."""
    for name in sorted(names):
        _put(f"{work.name}/{_CURRENT}/{name}", work.parent / name, work)
    _flush(work.parent)
    _put(version, work / _CURRENT, work)
    _flush(work)
    _settle(work)


def _settle(work: Path) -> None:
    """Puts the files themselves in the place of the links. A link that leads nowhere stands for no file."""
    for link in _links_into(work):
        if (file := work / _CURRENT / link.name).is_symlink():
            _put(os.readlink(file).removeprefix(_UP), link, work)
        elif file.exists():
            _put(file, link, work)
        else:
            link.unlink()
    _flush(work.parent)


def _links_into(work: Path) -> list[Path]:
    links = sorted(filter(Path.is_symlink, work.parent.iterdir()))
    return [link for link in links if os.readlink(link) == f"{work.name}/{_CURRENT}/{link.name}"]


def _put(source: Path | str, target: Path, work: Path) -> None:
    """In one step, makes `target` a hard link to a file, or a symbolic link with the given text."""
    (link := work / "next").unlink(missing_ok=True)
    (os.link if isinstance(source, Path) else os.symlink)(source, link)
    link.replace(target)


def _move(moves: list[tuple[Path, Path]], folder: Path) -> None:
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


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(*paths: Path) -> None:
    """Some file systems report a full disk only now."""
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)
