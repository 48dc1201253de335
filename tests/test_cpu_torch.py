"""Which build of torch the set-up takes. Real pip installs empty wheels from folders, with no network."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pip
import pytest

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "9.9.0"

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or Path("/dev/nvidiactl").exists() or bool(shutil.which("nvidia-smi")),
    reason="It takes a Linux machine with no GPU.",
)


def index_with(folder, *versions):
    (folder / "torch").mkdir(parents=True)
    wheels = {version: f"torch-{version}-py3-none-any.whl" for version in versions}
    for version, name in wheels.items():
        with zipfile.ZipFile(folder / "torch" / name, "w") as wheel:
            info = f"torch-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    links = (f'<a href="{name}">{name}</a>' for name in wheels.values())
    (folder / "torch/index.html").write_text("".join(links))
    return folder.as_uri()


@pytest.fixture
def set_up(tmp_path):
    """Runs the script, and returns how it ended and the builds that are then installed."""
    venv.create(tmp_path / "venv", symlinks=True)
    (tmp_path / "constraints.txt").write_text(f"# A comment.\ntorch=={RELEASE}\n")
    (tmp_path / "bin").mkdir()
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "pip").symlink_to(Path(pip.__file__).parent)

    def run(usual, torchs_own, **more):
        variables = {
            "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_INDEX_URL": index_with(tmp_path / "usual", *usual),
            "TORCH_CPU_INDEX": index_with(tmp_path / "own", *torchs_own),
        }
        command = ["sh", ROOT / "scripts/cpu-torch.sh", "venv"]
        done = subprocess.run(
            command, cwd=tmp_path, env=variables | more, capture_output=True, text=True, timeout=120
        )
        return done, [path.stem.removeprefix("torch-") for path in packages.glob("torch-*")]

    return run


CPU = f"{RELEASE}+cpu"


@pytest.mark.parametrize(("usual", "torchs_own"), [([RELEASE], [CPU]), ([RELEASE, CPU], [])])
def test_with_no_gpu_it_takes_the_cpu_build_from_wherever_that_is(set_up, usual, torchs_own):
    done, installed = set_up(usual, torchs_own)
    assert (done.returncode, installed, done.stderr) == (0, [CPU], "")


def test_it_says_so_if_there_is_no_cpu_build(set_up):
    done, installed = set_up([RELEASE], ["9.8.0+cpu"])
    assert (done.returncode, installed) == (0, [])
    assert "several gigabytes" in done.stderr


def test_a_machine_with_a_gpu_gets_no_cpu_build(set_up, tmp_path):
    (tmp_path / "bin/nvidia-smi").symlink_to(shutil.which("true"))
    done, installed = set_up([RELEASE], [CPU])
    assert (done.returncode, installed) == (0, [])


@pytest.mark.parametrize(("build", "status"), [("cuda", 0), ("rocm", 2)])
def test_another_build_can_be_asked_for(set_up, build, status):
    done, installed = set_up([RELEASE], [CPU], TORCH_BUILD=build)
    assert (done.returncode, installed) == (status, [])
