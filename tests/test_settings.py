"""The command line and config files: typed, applied left to right, and strict about names."""

from dataclasses import dataclass, field, fields
from typing import ClassVar, Literal

import pytest
from helpers import launch
from hypothesis import example, given
from hypothesis import strategies as st

import prepare_data
import sft
from common.cli import describe, read
from common.console import UserError
from common.settings import BaseSettings


@dataclass(kw_only=True)
class Settings(BaseSettings):
    data: str | list[str] | None = None
    prompt: str = ""
    prompts: list[str] = field(default_factory=list)
    weights: list[float] | None = None
    lr: float = 0.1
    dim: int = 8
    hidden: int | None = None
    max_steps: int | None = 10
    epochs: float | None = None
    shuffle: bool = False
    dtype: Literal["auto", "float32"] = "auto"

    ONE_OF: ClassVar = [("max_steps", "epochs")]
    LIMITS: ClassVar = {"lr": (0, 1)}

    def __post_init__(self):
        self.derive(hidden=self.hidden or 4 * self.dim)


@pytest.fixture
def config(tmp_path):
    def write(source):
        (tmp_path / "recipe.py").write_text(source)
        return str(tmp_path / "recipe.py")

    return write


@pytest.mark.parametrize(
    ("line", "name", "expected"),
    [
        ("--lr=1", "lr", 1.0),
        ("--lr 3e-4", "lr", 0.0003),
        ("--max-steps=1e5", "max_steps", 100_000),
        ("--max_steps=none", "max_steps", None),
        ("--shuffle --dim=2", "shuffle", True),
        ("--shuffle --shuffle false", "shuffle", False),
        ("--dtype=Float32", "dtype", "float32"),
        ("--data=2024", "data", "2024"),
        ("--data=['a','b']", "data", ["a", "b"]),
        ("--data a.txt b.txt", "data", ["a.txt", "b.txt"]),
        ("--weights=3,1", "weights", [3.0, 1.0]),
        ("--weights 3 1", "weights", [3.0, 1.0]),
        ("--prompts=Hello", "prompts", ["Hello"]),
        ("--prompts=1,2", "prompts", ["1,2"]),
    ],
)
def test_a_value_takes_the_type_of_its_setting(line, name, expected):
    assert repr(getattr(read(Settings, line.split()), name)) == repr(expected)


@given(st.text(st.sampled_from("a1 ,='\"[]()-\n#小")))
@example("None")
@example('"Hello", "you"')
@example("-" * 10_000 + "1")
def test_text_arrives_as_typed(text):
    assert read(Settings, [f"--prompt={text}"]).prompt == text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max_step=5", "unknown setting 'max_step'. Did you mean 'max_steps'"),
        ("--dim=1.5", "dim must be int"),
        ("--dim=True", "dim must be int"),
        ("--dim=-1", "dim must be at least 1"),
        ("--lr=2", "lr must be from 0 to 1"),
        ("--epochs=1e999", "epochs must be at least 0, not inf"),
        ("--weights=1,-1", "weights must be at least 0"),
        ("--shuffle=maybe", "shuffle must be bool"),
        ("--dtype=fp32", "must be auto or float32"),
        ("--dim", "--dim needs a value"),
        ("dim=4", "a setting is written --name=value"),
        ("--data a.txt recipe.py", "Put config files first"),
    ],
)
def test_a_wrong_argument_is_named(line, message):
    with pytest.raises(UserError, match=message):
        read(Settings, line.split())


def test_the_last_assignment_wins_and_derived_values_follow(config):
    recipe = config("dim = 16\nepochs = 2")
    cfg = read(Settings, ["--dim=4", recipe])
    assert (cfg.dim, cfg.hidden, cfg.epochs, cfg.max_steps) == (16, 64, 2, None)
    cfg = read(Settings, [recipe, "--dim=4", "--max_steps=7"])
    assert (cfg.dim, cfg.hidden, cfg.epochs, cfg.max_steps) == (4, 16, None, 7)


def test_a_config_may_import_and_compute(config):
    recipe = config("import math\nfrom os import sep\n_n = 9\ndef root(n): return math.isqrt(n)\ndim = root(_n)")
    assert read(Settings, [recipe]).dim == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [("dimm = 4", "Did you mean 'dim'"), ("dim = '4'", "must be int"), ("\ndim = 1 / 0", "line 2"), ("\n(", "line 2")],
)
def test_a_mistake_in_a_config_names_the_file(config, source, message):
    with pytest.raises(UserError, match=f"recipe.py.*{message}"):
        read(Settings, [config(source)])


def test_help_lists_every_setting_with_its_default_and_meaning():
    lines = launch("prepare_data", "--help=all").stdout.splitlines()
    meanings = dict(line.split(maxsplit=1) for line in lines if line.startswith("  --"))
    assert set(meanings) == {f"--{f.name}={f.default!r}" for f in fields(prepare_data.Settings) if f.init}
    assert meanings["--vocab_size=4096"].startswith("upper bound")


def test_plain_help_fits_a_screen_and_shows_the_values_of_the_recipe(config):
    lines = launch("sft", config("lora_rank = 7\ndef data(): return []"), "--help", "--epochs=5").stdout.splitlines()
    flags = [line.split()[0] for line in lines if line.startswith("  --")]
    assert len(lines) < 40 and flags[0] == "--init_from=None" and {"--lora_rank=7", "--epochs=5.0"} <= set(flags)


def test_the_whole_help_lists_each_setting_once():
    lines = describe(sft.Settings, [], everything=True).splitlines()
    names = [line[4:].partition("=")[0] for line in lines if line.startswith("  --")]
    assert sorted(names) == sorted(sft.Settings(init_from="a", data="a").values())


def test_settings_are_frozen_and_a_copy_takes_changes():
    cfg = read(prepare_data.Settings, ["--data=no such file", "--vocab_size=300"])
    with pytest.raises(AttributeError, match="settings do not change"):
        cfg.vocab_size = 400
    assert (cfg.updated(vocab_size=400).vocab_size, cfg.vocab_size) == (400, 300)
