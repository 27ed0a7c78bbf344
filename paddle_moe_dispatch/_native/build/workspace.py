"""A folder in which ninja builds. It keeps its objects, so an edit recompiles only what it touches.

It compiles its own copy of the sources, in which a file is rewritten only if its contents differ.
So several checkouts can share it, and neither their paths nor their files' dates matter.
"""

from __future__ import annotations

import fcntl
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import BuildError
from .recipe import Step
from .sources import Sources
from .toolchain import find_ninja

_PROGRESS = "paddle_moe_dispatch: ["
_RUNNING = "running"  # a file that exists while ninja runs


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Wait for the sole use of a workspace. The system frees the lock if its holder dies."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:  # Some network file systems have no locks. Each process then builds alone.
            with tempfile.TemporaryDirectory(dir=folder.parent) as private:
                yield Path(private)
            return
        try:
            _discard_if_killed(folder)
            folder.mkdir(exist_ok=True)
            yield folder
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile has the file open


def _discard_if_killed(folder: Path) -> None:
    """A killed build's compilers may still be writing there, so the folder is moved away first."""
    if (folder / _RUNNING).exists():
        folder.rename(folder.with_suffix(f".killed-{uuid.uuid4().hex}"))
    for killed in folder.parent.glob(f"{folder.name}.killed-*"):
        shutil.rmtree(killed, ignore_errors=True)


def build(folder: Path, sources: Sources, steps: Iterable[Step]) -> None:
    """Run those steps that are out of date, on all cores."""
    command = [*find_ninja(), "-j", str(len(os.sched_getaffinity(0)))]
    _copy_sources(sources, folder / "csrc")
    (folder / "build.ninja").write_text(_manifest(steps), encoding="utf-8")
    (folder / _RUNNING).touch()
    with subprocess.Popen(
        command,
        cwd=folder,
        env={**os.environ, "NINJA_STATUS": f"{_PROGRESS}%f/%t] "},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as ninja:
        try:
            messages = _show_progress(ninja.stdout or ())
        except BaseException:  # such as Ctrl-C
            ninja.send_signal(signal.SIGINT)
            ninja.communicate()
            raise
        finally:
            if ninja.wait() >= 0:  # it was not killed, so it has waited for its compilers
                (folder / _RUNNING).unlink()
    if ninja.returncode != 0:
        failure = messages[max(messages.find("FAILED: "), 0) :]
        raise BuildError(f"building paddle_moe_dispatch failed, in {folder}:\n{failure[:6000]}")


def _copy_sources(sources: Sources, folder: Path) -> None:
    for path in list(folder.rglob("*")):
        if path.is_file() and path.relative_to(folder).as_posix() not in sources.files:
            path.unlink()
    for name, contents in sources.files.items():
        path = folder / name
        if not path.exists() or path.read_bytes() != contents:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)


def _manifest(steps: Iterable[Step]) -> str:
    lines = ["rule run", "  command = $line", "  description = $name"]
    for step in {step.output: step for step in steps}.values():
        lines += [
            f"build {step.output}: run {' '.join(step.inputs)}",
            f"  line = {shlex.join(step.command).replace('$', '$$')}",
            f"  name = {step.inputs[0] if step.depfile else step.output}",
            f"  depfile = {step.depfile}",
        ]
    return "\n".join(lines) + "\n"


def _show_progress(lines: Iterable[str]) -> str:
    """On a terminal, keep one line up to date. Returns all else that ninja printed."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    erase, messages = "\r\x1b[K", []
    for line in lines:
        if not line.startswith(_PROGRESS):
            messages.append(line)
        elif on_terminal:
            print(erase + line.rstrip(), end="", file=sys.stderr, flush=True)
    if on_terminal:
        print(erase, end="", file=sys.stderr, flush=True)
    return "".join(messages)
