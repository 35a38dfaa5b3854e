import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from helpers import ROOT, TINY_RUN, flags, metrics
from packaging.requirements import Requirement

from common import console


def test_a_library_before_its_first_major_version_is_held_below_it():
    """The tests' own packages hold some back, so a plain install could get a version that no test has seen."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    young = [Requirement(line) for group in groups for line in group if ">=0." in line]
    assert young and not [one.name for one in young if one.specifier.contains("1.0.0")]


NOTEBOOK = """
import common, model, torch, flatlm
lm = flatlm.load({folder!r})
assert lm.generate(["a dog", "the cat likes"], temperature=0) == ["the sea!", "a bird."]
assert lm.generate([[dict(role="user", content="a dog")]], temperature=0) == ["the sea!"]
ids = torch.tensor([lm.tokenizer.encode("the cat sees a bird.")])
losses, _ = lm.model(ids[:, :-1], ids[:, 1:])
hidden, _ = lm.model.model(lm.model.embed(ids), None, None)
expected = torch.nn.functional.cross_entropy(lm.model.logits(hidden)[0, :-1], ids[0, 1:], reduction="none")
torch.testing.assert_close(losses[0], expected)
import common, model
assert common.MINE and model.MINE
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs a Python that has the wheel installed."""
    folder = tmp_path_factory.mktemp("wheel")
    skipped = shutil.ignore_patterns(".*", "out", "data", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=skipped)
    shutil.copy(ROOT / ".gitignore", source)
    build = f"import setuptools.build_meta as backend; backend.build_wheel({str(folder)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"flatlm"}
        wheel.extractall(folder / "site")

    def run(*arguments, cwd, fails=False):
        environment = os.environ | {"PYTHONPATH": str(folder / "site")}
        options = {"cwd": cwd, "env": environment, "capture_output": True, "encoding": "utf-8"}
        result = subprocess.run([sys.executable, *map(str, arguments)], **options)
        assert bool(result.returncode) == fails, result.stdout + result.stderr
        return result.stderr if fails else result.stdout

    return run


def test_the_wheel_works_outside_the_checkout(python, tmp_path, text_file, chat_run):
    (work := tmp_path / "mes données").mkdir()
    for name in ("model.py", "common.py"):
        (work / name).write_text("MINE = True\n")
    python("-c", NOTEBOOK.format(folder=str(chat_run)), cwd=work)
    python("-m", "flatlm", "pretrain", "config/small.py", f"--data={text_file}", "--max_steps=2", cwd=work)
    assert metrics(work / "out/small", "step") == [2]
    assert python("out/small/source/generate.py", "--prompt=the", "--max_new_tokens=3", cwd=work).startswith("the")


def test_init_gives_a_folder_in_which_the_readme_holds(python, tmp_path, base_run):
    python("-m", "flatlm", "init", "mine", cwd=tmp_path)
    assert "exists already" in python("-m", "flatlm", "init", "mine", cwd=tmp_path, fails=True)
    mine, readme = tmp_path / "mine", (ROOT / "README.md").read_text(encoding="utf-8")
    named = re.findall(r"[\w/]+\.(?:py|sh|csv)\b", " ".join(re.findall(r"(?:python|bash) .*", readme)))
    assert "examples/support.csv" in named and [name for name in named if not (mine / name).is_file()] == []
    build = f"import setuptools.build_meta as backend; backend.build_editable({str(tmp_path)!r})"
    python("-c", build, cwd=mine)  # as run.sh installs it
    tiny = flags(init_from=base_run, max_steps=1, seq_len=512, sample_prompts=[])
    python("sft.py", "config/support.py", "--data=examples/support.csv", *tiny, cwd=mine)
    assert metrics(mine / "out/support", "step") == [1]


def test_the_installed_command_does_not_ignore_an_edit(python, tmp_path):
    python("-m", "flatlm", "init", "mine", cwd=tmp_path)
    python("-m", "flatlm", "plot", "--help", cwd=tmp_path / "mine")
    with (tmp_path / "mine/model.py").open("a") as file:
        file.write("EDITED = True\n")
    for place in ("mine", "mine/config"):
        said = python("-m", "flatlm", "pretrain", "config/small.py", cwd=tmp_path / place, fails=True)
        assert "model.py differs" in said and f"python {tmp_path / 'mine/pretrain.py'}" in said


# The run's model.py gets a file of its own to import, which leaves a trace when it is executed.
EDITED = """
import pathlib, sys, torch, flatlm
ids = torch.arange(20)[None]
flatlm.load({stock!r})
try:
    flatlm.load("run")
except Exception as error:
    assert type(error).__name__ == "UserError", error
assert not pathlib.Path("executed").exists()

own, best, old = (flatlm.load(name, source=True) for name in ("run", "run/best", "old"))
stock = flatlm.load({stock!r})
assert pathlib.Path("executed").exists() and not list(pathlib.Path("run").rglob("__pycache__"))
scales = [getattr(sys.modules[type(lm.model).__module__], "SCALE", None) for lm in (own, best, old, stock)]
assert scales == [2, 2, 3, None], scales
assert len(own.generate("the", max_new_tokens=3)) == 1

import transformers
plain = transformers.Qwen3ForCausalLM.from_pretrained("run")
for layer in plain.model.layers:
    layer.mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
torch.testing.assert_close(own.model(ids), plain(ids).logits, atol=1e-4, rtol=1e-4)
"""


def test_a_run_keeps_the_code_that_it_started_with_and_opens_with_it(python, tmp_path, text_file, base_run):
    python("-m", "flatlm", "init", "mine", cwd=tmp_path)
    (tmp_path / "mine/scale.py").write_text("open('executed', 'w').close()\nSCALE = 2\n")
    model = tmp_path / "mine/model.py"
    edited, count = re.subn(r"return (self\.down_proj\()", r"return SCALE * \1", model.read_text())
    edited = edited.replace("import torch\n", "import torch\nfrom scale import SCALE\n", 1)
    model.write_text(edited)
    # A config runs after the imports. This one edits the code and itself, as a user does during a slow start.
    config = "for _path in ('mine/model.py', __file__):\n    open(_path, 'a').write('# the next experiment')\n"
    (tmp_path / "slow.py").write_text(config)
    python("mine/pretrain.py", "slow.py", *flags(**TINY_RUN, data=text_file, out_dir="run"), cwd=tmp_path)
    assert count and (tmp_path / "run/source/model.py").read_text() == edited
    assert (tmp_path / "run/source/config/slow.py").read_text() == config

    # A later copy of the code counts. This one has its loader where flatlm 0.2 had it.
    old = shutil.copytree(base_run, tmp_path / "old")
    latest = shutil.copytree(base_run / "source", old / "source/resumed-001")
    (latest / "common/inference/loaded.py").rename(latest / "common/loaded.py")
    (latest / "model.py").write_text((latest / "model.py").read_text() + "SCALE = 3\n")
    (tmp_path / "executed").unlink()
    python("-c", EDITED.format(stock=str(base_run)), cwd=tmp_path)


def test_a_copy_asks_for_an_extra_of_the_installed_flatlm_and_keeps_runs_out_of_git(tmp_path, monkeypatch, python):
    python("-m", "flatlm", "init", "mine", cwd=tmp_path)
    assert "/out/" in (tmp_path / "mine/.gitignore").read_text() and (tmp_path / "mine/docs/race.png").is_file()
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(console.UserError, match=re.escape(f'pip install -e "{ROOT}[xlsx]"')):
        console.library("absent", "xlsx", "reading")
    (tmp_path / "flatlm").mkdir()
    with pytest.raises(console.UserError, match=re.escape('pip install "flatlm[xlsx]"')):
        console.library("absent", "xlsx", "reading")
