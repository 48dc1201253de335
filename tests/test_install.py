"""durabench as users get it: installed away from the checkout, and run from somewhere else."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | environment, capture_output=True, text=True, timeout=240
    )
    said = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    assert result.returncode == 0, "\n".join([result.stdout, *said])
    return result


def built_wheel(folder):
    """By way of the source distribution, so that a file missing from either shows."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(folder):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("Needs git, and a checkout that it made.")
    return f"git+{ROOT.as_uri()}"


def install(source, prefix):
    """Into a new environment that borrows this one's libraries, so that nothing is downloaded."""
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    # Python reads no .pth file in a folder added this way, so an editable durabench stays out.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(prefix / "bin/python", "-m", "pip", "install", "--no-compile", *offline, source, cwd=prefix)
    where = "import durabench; print(durabench.__file__)"
    assert run(prefix / "bin/python", "-c", where, cwd=prefix).stdout.startswith(str(packages))
    return prefix / "bin/durabench"


def imports_of(*command, cwd):
    profile = run(*command, cwd=cwd, PYTHONPROFILEIMPORTTIME="1").stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in profile.splitlines()}


@pytest.mark.parametrize("source", [built_wheel, pytest.param(git_url, marks=pytest.mark.long)])
def test_an_installed_copy_runs_and_reports_without_torch(tmp_path, source):
    durabench = install(source(tmp_path), tmp_path / "environment")
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    assert not {"torch", "pandas"} & imports_of(durabench, "--help", cwd=elsewhere)
    assert not {"torch", "pandas"} & imports_of(durabench, "--version", cwd=elsewhere)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run(durabench, "--version", cwd=elsewhere).stdout == f"durabench {version}\n"

    flags = ["--workload", "quick", "--size", "1MiB", "--rounds", "1", "--strategy", "overwrite"]
    assert "torch" in imports_of(durabench, "run", *flags, "--out", "run.jsonl", cwd=elsewhere)

    report = ["report", "run.jsonl", "--html", "page.html"]
    assert "torch" not in imports_of(durabench, *report, cwd=elsewhere)
    assert "overwrite" in (elsewhere / "page.html").read_text()
