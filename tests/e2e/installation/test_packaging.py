"""The product as pip installs it. Only the product is installed; its dependencies are the tests'."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.environment import ROOT, find_program

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def install_product(requirement, site_directory):
    command = [*PIP, "install", *OFFLINE, "--target", site_directory, requirement]
    subprocess.run(command, check=True)


def run_installed(site_directory, *command):
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    return subprocess.check_output(command, cwd=site_directory.parent, env=environment, text=True)


def copy_numba_cache(site_directory):
    """numba accepts a cache entry if the source file has the size and time that it recorded."""
    for path in (ROOT / "cadcore").rglob("*.nb[ic]"):
        source = path.parents[1] / f"{path.name.partition('.')[0]}.py"
        if source.exists():
            shutil.copy(path, site_directory / path.relative_to(ROOT))
            shutil.copystat(source, site_directory / source.relative_to(ROOT))


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", directory, ROOT], check=True)
    install_product(next(directory.glob("*.whl")), directory / "site")
    copy_numba_cache(directory / "site")
    return directory / "site"


def test_wheel_is_imported_from_outside_the_checkout(wheel_directory):
    code = "import cadcore; print(cadcore.__file__)"
    module_path = run_installed(wheel_directory, sys.executable, "-c", code)
    assert module_path.startswith(str(wheel_directory))


def test_wheel_runs_the_demo(wheel_directory):
    program = wheel_directory / "bin" / "perinode"
    output = run_installed(wheel_directory, program, "demo", "--out", "out")
    assert "synthetic" in output and "growing" in output and "Lung-RADS 4B" in output
    file_names = {path.name for path in (wheel_directory.parent / "out").iterdir()}
    assert {"sr.dcm", "seg.dcm", "summary.png"} <= file_names


def test_git_url_installs_every_tracked_file_and_the_command(tmp_path):
    git, site_directory = find_program("git", "git"), tmp_path / "site"
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    install_product(f"git+{ROOT.as_uri()}", site_directory)
    tracked = subprocess.check_output(
        [git, "ls-tree", "-r", "--name-only", "HEAD", "agent", "cadcore"], cwd=ROOT, text=True
    )
    assert [name for name in tracked.split() if not (site_directory / name).exists()] == []
    assert "demo" in run_installed(site_directory, site_directory / "bin" / "perinode", "--help")
