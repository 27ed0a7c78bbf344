"""Each way of installing, into a new environment, then the main job from outside the checkout.

The new environments see this one's Paddle, which pip must leave alone, and its pip.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import paddle
from support.builds import MAIN_JOB, MODULE_JOB, cache_with_objects_only, modules_in
from support.processes import ROOT

from paddle_moe_dispatch._native.build.modules import available_modules
from paddle_moe_dispatch._native.build.toolchain import find_ninja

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
    venv.create(tmp_path / "env")
    site = next((tmp_path / "env").glob("lib/python*/site-packages"))
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in Path(paddle.__file__).parents[1].iterdir():
        if "paddle_moe_dispatch" not in entry.name and not entry.name.startswith("ninja"):
            (borrowed / entry.name).symlink_to(entry)
    (site / "borrowed.pth").write_text(f"{borrowed}\n")
    return tmp_path / "env/bin/python"


def check_main_job(python, **variables):
    folder = python.parents[2]
    done = run(
        python, "-c", f"{MAIN_JOB}{MODULE_JOB}; print(pmd.__file__)", cwd=folder, **variables
    )
    result, location = done.stdout.split("\n")[:2]
    assert result == "[[2.0], [1.0]]" and location.startswith(str(folder / "env"))
    assert not list(folder.glob("env/lib/*/site-packages/paddlepaddle*"))
    return done.stderr


def files_of(folder, pattern):
    return {path.relative_to(folder) for path in folder.rglob(pattern)}


def test_a_wheel_builds_on_first_import(project, python, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, project, cwd=tmp_path)
    run(python, "-m", "pip", "install", next(tmp_path.glob("*.whl")), cwd=tmp_path)
    assert python.with_name("ninja").exists()
    package = next(tmp_path.glob("env/lib/*/site-packages/paddle_moe_dispatch"))
    assert files_of(package, "*.py") == files_of(ROOT / "paddle_moe_dispatch", "*.py")
    assert files_of(package / "csrc", "*.[ch]*") == files_of(ROOT / "csrc", "*.[ch]*")
    cache = cache_with_objects_only(tmp_path / "cache")
    assert check_main_job(python, **cache).count("compiling its operators") == 1
    assert "compiling its" not in check_main_job(python, **cache)


def test_a_git_url(project, python):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *words, cwd=project)
    run(python, "-m", "pip", "install", f"git+file://{project}", cwd=project.parent)
    check_main_job(python)


def test_setup_ops_installs_a_package_that_needs_no_compiler(project, python, tmp_path):
    cache = cache_with_objects_only(tmp_path / "cache")
    # This environment has no ninja of its own, and another version would compile everything again.
    cache["PATH"] = os.pathsep.join([os.path.dirname(find_ninja()[0]), os.environ["PATH"]])
    assert run(python, "setup_ops.py", "build", cwd=project, **cache).stdout.strip().endswith(".so")
    every = sorted(module.name for module in available_modules(paddle.is_compiled_with_cuda()))
    assert modules_in(tmp_path / "cache") == every
    run(python, "setup_ops.py", "install", cwd=project, **cache)
    assert modules_in(next(tmp_path.glob("env/lib/*/site-packages/*/prebuilt"))) == every
    unused = tmp_path / "unused"
    check_main_job(python, PADDLE_MOE_DISPATCH_CACHE=str(unused), CXX="no-such-compiler")
    assert not unused.exists()
