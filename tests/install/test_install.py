"""fl-dp works once installed, far from its checkout. Nothing is downloaded."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

pytestmark = pytest.mark.slow


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what a build needs, as it stands in the checkout."""
    copy = tmp_path / "source"
    for folder in ("fl_dp", "conf"):
        shutil.copytree(CHECKOUT / folder, copy / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / file, copy)
    return copy


def built_wheel(source):
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    return shutil.move(wheel, source.parent)


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", *author, "commit", "--no-gpg-sign", "--message=Copy", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [built_wheel, git_url])
def test_an_installed_copy_runs_in_an_empty_folder(package, source, tmp_path):
    home, empty = tmp_path / "venv", tmp_path / "empty"
    empty.mkdir()
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home, "platbase": home}))
    # Folders named here join the path, but their own .pth files, and so editable installs, do not.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    locate = "import importlib.util as u; s = u.find_spec('fl_dp'); print(s and s.origin)"
    assert call(python, "-c", locate, cwd=empty).strip() == "None"

    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    call(python, "-m", "pip", "install", *offline, package(source), cwd=empty)
    shutil.rmtree(source)
    assert Path(call(python, "-c", locate, cwd=empty).strip()).is_relative_to(packages)

    call(home / "bin" / "fl-dp", "rounds=2", cwd=empty)
    (result,) = empty.rglob("result.json")
    record = json.loads(result.read_text())
    assert (record["status"], record["rounds_completed"]) == ("finished", 2)
    assert {"model.pt", "metrics.csv"} <= {file.name for file in result.parent.iterdir()}
