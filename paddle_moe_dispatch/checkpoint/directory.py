"""A checkpoint's directory, which several jobs may save to and load from at once.

Each save writes a folder whose name is never used again, and then replaces the manifest in one
step. Whoever writes or reads a folder holds a shared lock on a file in it, which ends with the
process. A folder is removed only if the manifest does not name it and nobody holds that lock.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from .manifest import NAME, Manifest, read_text

_SAVE = re.compile(r"save-(\d{6,})(-[0-9a-f]{8})?")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Directory:
    """One rank of a job holds the locks for all of them, until it calls `release`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._locks = ExitStack()

    def begin_save(self) -> str:
        """Make a folder and lock it, and return its name."""
        self._current_saves()  # never replace what this release cannot read
        self.path.mkdir(parents=True, exist_ok=True)
        self.sweep()  # a saver that was killed may have filled the disk
        while True:
            found = filter(None, map(_SAVE.fullmatch, os.listdir(self.path)))
            number = max((int(one[1]) for one in found), default=0) + 1
            folder = self.path / f"save-{number:06d}-{secrets.token_hex(4)}"
            folder.mkdir()
            with suppress(FileNotFoundError):  # until it is locked, another job may sweep it
                _lock(self._locks.enter_context(_lock_file(folder).open("x+b")), fcntl.LOCK_SH)
                if _lock_file(folder).exists():
                    return folder.name

    def commit(self, save: str, manifest: Manifest) -> None:
        """Make `save`, whose files have been flushed, the directory's checkpoint."""
        draft = self.path / save / NAME
        draft.write_bytes(manifest.text)
        for path in (draft, draft.parent, self.path):
            flush(path)
        if missing := [name for name in manifest.files if not (self.path / name).exists()]:
            raise ValueError(
                f"{self.path / missing[0]} was written, but is not there; expected a directory that"
                " all ranks share"
            )
        os.replace(draft, self.path / NAME)
        flush(self.path)

    def begin_load(self) -> Manifest | None:
        """The present checkpoint, locked. None if there is none."""
        text = read_text(self.path)
        while text is not None:
            manifest = Manifest(self.path, text)
            for save in manifest.saves:
                with suppress(OSError):  # a newer save has swept it, or reading will name the fault
                    file = self._locks.enter_context(_lock_file(self.path / save).open("rb"))
                    _lock(file, fcntl.LOCK_SH)
            if (text := read_text(self.path)) == manifest.text:
                return manifest
            self.release()
        return None

    def release(self) -> None:
        self._locks.close()

    def sweep(self) -> None:
        """Remove the folders that nobody needs. What cannot go now is left to the next save."""
        with suppress(OSError, ValueError):
            for name in set(filter(_SAVE.fullmatch, os.listdir(self.path))) - self._current_saves():
                with suppress(OSError):
                    self._remove(self.path / name)

    def _remove(self, folder: Path) -> None:
        if not os.listdir(folder):
            folder.rmdir()  # which fails if its saver has made the lock file since
            return
        with ExitStack() as stack:
            with suppress(FileNotFoundError):  # a saver makes it first, so this one has no saver
                file = stack.enter_context(_lock_file(folder).open("r+b"))
                _lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder.name in self._current_saves():  # its saver has just finished
                return
            shutil.rmtree(folder, ignore_errors=True)
        folder.rmdir()  # NFS keeps the lock file, and so the folder, until the file is closed

    def _current_saves(self) -> set[str]:
        text = read_text(self.path)
        return set() if text is None else Manifest(self.path, text).saves


def _lock_file(folder: Path) -> Path:
    """Version 1 has no file for the purpose, and a load writes nothing."""
    is_version_1 = re.fullmatch(r"save-\d+", folder.name)
    return folder / ("rank-00000.pdparams" if is_version_1 else "lock")


def _lock(file: IO[bytes], operation: int) -> None:
    """A file system with no locks still serves one job at a time."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
