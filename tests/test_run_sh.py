"""run.sh, in a copy of the tree whose .venv leads to the Python of the tests."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, metrics, weights_bytes

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs bash")


@pytest.fixture
def run_sh(tmp_path):
    root = shutil.copytree(ROOT, tmp_path / "mon dépôt", ignore=shutil.ignore_patterns(".*", "out", "data", "build"))
    (python := root / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    for name in ("pyvenv.cfg", "installed-parquet", "installed-parquet,plot,gguf"):
        shutil.copyfile(root / "pyproject.toml", root / ".venv" / name)

    def run(*arguments, status=0):
        result = subprocess.run(["bash", root / "run.sh", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


def test_the_main_job_takes_settings(run_sh, tmp_path, text_file):
    run_sh(f"--data={text_file}", "--max_steps=2", "--out_dir=my run")
    assert metrics(tmp_path / "my run", "step") == [2]


def test_all_goes_from_text_to_a_report_and_does_nothing_twice(run_sh, tmp_path, text_file, chat_file):
    assert "does not know '--texts=x'" in run_sh("all", "--texts=x", status=2)
    flags = [f"--text={text_file}", f"--chats={chat_file}", "--minutes=0.02", "--out_dir=mes données"]
    run_sh("all", *flags)
    out = tmp_path / "mes données"
    report = (out / "report.md").read_text(encoding="utf-8")
    assert "> the cat" in report and "final val_bpb" in report
    assert (out / "chat.gguf").read_bytes().startswith(b"GGUF") and (out / "chat.png").exists()
    os.utime(out / "chat/training-meta.json", (0, 0))  # as after a copy: file times decide nothing
    (out / "report.md").write_text("my notes")
    assert run_sh("all", *flags).count("is finished") == 2
    assert [path.name for path in out.glob("replaced-*/*")] == ["report.md"]
    assert (out / "replaced-1/report.md").read_text() == "my notes"

    first = weights_bytes(out / "chat")
    assert "tuned anew" in run_sh("all", *flags, "--minutes=0.04")
    (kept,) = out.glob("chat-*")
    assert weights_bytes(kept) == first != weights_bytes(out / "chat")


# It notes its arguments, makes environments of copies of itself, and ends its lines as Python does on Windows.
FAKE_PYTHON = r"""
echo "$*" >> "$CALLS"
case $* in
  "-m venv "*) mkdir -p "$3/${VENV_PYTHON%/*}"; cp "$0" "$3/$VENV_PYTHON"; touch "$3/pyvenv.cfg" ;;
  "-m pip show"*) [ -n "$INSTALLED" ] ;;
  *device_count*) printf '%s\r\n' "$GPUS" ;;
  *version.cuda*) printf '%s\r\n' "${INSTALLED:-13.0}" ;;
  *out_dir*) printf 'out/small\r\n' ;;
esac
"""
FAKE_SMI = r"""
[ -n "$DRIVER" ] || { echo "NVIDIA-SMI has failed"; exit 9; }
case $1 in
  *driver_version) printf '%s\r\n' "$DRIVER" ;;
  *compute_cap) [ -n "$CAPABILITIES" ] || { echo "not a valid field"; exit 2; }; printf '%s\r\n' $CAPABILITIES ;;
esac
"""
WINDOWS = "MINGW64_NT-10.0-26100"


@pytest.fixture
def on_machine(tmp_path):
    """Run a lone run.sh where every Python, uname and nvidia-smi is a fake. Gives the calls to Python, and stderr."""
    for name in ("run.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (programs := tmp_path / "programs").mkdir()
    for name in ("dirname", "tr", "awk", "sort", "sed", "cmp", "cp", "mkdir", "touch"):
        (programs / name).symlink_to(shutil.which(name))

    def run(system, driver="", capabilities="", installed="", python=FAKE_PYTHON, status=0):
        scripts = {"uname": f"echo {system}", "nvidia-smi": FAKE_SMI, "python": python}
        scripts["python3"] = "exit 49" if system == WINDOWS else python  # the Store's stub
        for name, script in scripts.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        (calls := tmp_path / "calls").touch()
        environment = {"PATH": str(programs), "CALLS": str(calls), "INSTALLED": installed, "DRIVER": driver}
        environment |= {"CAPABILITIES": capabilities, "GPUS": str(len(capabilities.split()))}
        environment["VENV_PYTHON"] = "Scripts/python.exe" if system == WINDOWS else "bin/python"
        command = [shutil.which("bash"), tmp_path / "run.sh"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return calls.read_bytes().decode(), result.stderr

    return run


@pytest.mark.parametrize(
    ("system", "driver", "capabilities", "build", "warning"),
    [
        (WINDOWS, "581.29", "8.9", "cu130", None),
        (WINDOWS, "581.29", "7.5", "cu130", None),
        (WINDOWS, "566.36", "8.6", "cu126", None),
        (WINDOWS, "576.02", "12.0", "cu130", "driver 580"),
        (WINDOWS, "", "", None, None),
        ("Linux", "580.65.06", "9.0", None, None),
        ("Linux", "580.65.06", "12.0 6.1", "cu126", None),
        ("Linux", "535.104.05", "8.0", "cu126", None),
        ("Linux", "470.82.01", "", "cu126", "driver 525"),
        ("Darwin", "", "", None, None),
    ],
)
def test_the_build_of_torch_suits_the_gpu_and_its_driver(on_machine, system, driver, capabilities, build, warning):
    calls, said = on_machine(system, driver, capabilities)
    source = f"+{build} --index-url https://download.pytorch.org/whl/{build}" if build else ""
    assert f"-m pip install torch==2.13.0{source}\n" in calls
    assert warning in said if warning else "warning" not in said
    assert "generate.py --init_from=out/small --num_samples=2\n" in calls


def test_a_cpu_build_beside_a_driver_stays_and_every_run_says_how_to_replace_it(on_machine):
    for _ in range(2):
        calls, said = on_machine(WINDOWS, "581.29", "8.9", installed="None")
        assert "pip install torch" not in calls
        assert "python.exe -m pip install torch==2.13.0+cu130 --index-url" in said


@pytest.mark.parametrize("system", ["Linux", WINDOWS])
def test_several_gpus_go_through_torchrun_except_on_windows(on_machine, system):
    calls, said = on_machine(system, "581.29", "8.9 8.9")
    assert ("--nproc_per_node 2" in calls) == (system == "Linux")
    assert ("using one of 2 GPUs" in said) == (system == WINDOWS)


def test_without_a_recent_python_it_says_so(on_machine):
    assert "needs Python 3.11" in on_machine("Darwin", python="exit 1", status=1)[1]
