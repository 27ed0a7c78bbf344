"""Each way of installing, into a new environment, then the main job from outside the checkout.

The new environments see this one's Paddle, which pip must leave alone.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from test_build import MAIN_JOB, ROOT

from paddle_moe_dispatch._paddle import paddle

pytestmark = pytest.mark.installs
PROJECT = ["paddle_moe_dispatch", "csrc", "pyproject.toml", "setup_ops.py", "README.md", "LICENSE"]


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    for name in PROJECT:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    (folder / ".gitignore").write_text("__pycache__/\n")
    return folder


@pytest.fixture
def python(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    site = next((tmp_path / "env").glob("lib/python*/site-packages"))
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in Path(paddle.__file__).parents[1].iterdir():
        if "paddle_moe_dispatch" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (site / "borrowed.pth").write_text(f"{borrowed}\n")
    return tmp_path / "env/bin/python"


def check_main_job(python, **variables):
    folder = python.parents[2]
    done = run(python, "-c", f"{MAIN_JOB}; print(pmd.__file__)", cwd=folder, **variables)
    result, location = done.stdout.split("\n")[:2]
    assert result == "[[2.0], [1.0]]" and location.startswith(str(folder / "env"))
    assert not list(folder.glob("env/lib/*/site-packages/paddlepaddle*"))
    return done.stderr


def test_a_wheel_builds_on_first_import(project, python, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, project, cwd=tmp_path)
    run(python, "-m", "pip", "install", next(tmp_path.glob("*.whl")), cwd=tmp_path)
    cache = {"PADDLE_MOE_DISPATCH_CACHE": str(tmp_path / "cache")}
    assert check_main_job(python, **cache).count("compiling its operators") == 1
    assert "compiling its operators" not in check_main_job(python, **cache)


def test_a_git_url(project, python):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *words, cwd=project)
    run(python, "-m", "pip", "install", f"git+file://{project}", cwd=project.parent)
    check_main_job(python)


def test_setup_ops_installs_a_package_that_needs_no_compiler(project, python, tmp_path):
    assert run(python, "setup_ops.py", "build", cwd=project).stdout.strip().endswith(".so")
    run(python, "setup_ops.py", "install", cwd=project)
    unused = tmp_path / "unused"
    check_main_job(python, PADDLE_MOE_DISPATCH_CACHE=str(unused), CXX="no-such-compiler")
    assert not unused.exists()
