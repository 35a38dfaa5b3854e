import shutil

import pytest
from helpers import TINY_RUN, call, flags, metrics
from matplotlib.figure import Figure

import plot
from common.console import UserError
from common.evals.comparison import Curves


@pytest.fixture
def drawn(monkeypatch):
    """Each panel's curves by its title, of the last picture that was saved."""
    panels, save = {}, Figure.savefig

    def spy(picture, *args, **options):
        panels.update(
            {panel.get_title(): [line.get_xydata().T.tolist() for line in panel.lines] for panel in picture.axes}
        )
        save(picture, *args, **options)

    monkeypatch.setattr(Figure, "savefig", spy)
    return panels


def test_runs_stand_side_by_side_with_what_differs(base_run, chat_run, tmp_path, drawn, capsys):
    killed = shutil.copytree(chat_run, tmp_path / "café $x^$ run")
    with (killed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 81, "lo')
    call("plot", runs=[str(base_run), str(killed)], x="tokens", out=tmp_path / "new/plot.png")
    assert drawn["loss"] == [[metrics(run, "tokens"), metrics(run, "loss")] for run in (base_run, chat_run)]
    assert (tmp_path / "new/plot.png").read_bytes().startswith(b"\x89PNG")
    table = capsys.readouterr().out
    assert "| optimizer | muon | adamw |" in table and "| seed |" not in table
    assert (
        "| final val_loss | {:.4g} | {:.4g} |".format(*(metrics(x, "val_loss")[-1] for x in (base_run, chat_run)))
        in table
    )


def test_a_schedule_is_the_one_that_the_run_then_follows(base_run, text_file, tmp_path, drawn):
    command = " ".join(flags(**TINY_RUN | {"max_steps": 80}, data=text_file))
    call("plot", schedule=command, out=tmp_path / "plot.svg")
    assert drawn == {"lr": [[metrics(base_run, "step"), metrics(base_run, "lr")]]}


def test_mistakes_are_named(base_run, tmp_path):
    with pytest.raises(UserError, match="is no run folder"):
        call("plot", runs=tmp_path)
    with pytest.raises(UserError, match="no run has 'los'"):
        call("plot", runs=base_run, figures="los")


def test_a_dollar_in_the_name_of_a_metric_is_text(tmp_path, drawn):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/training-meta.json").write_text(
        '{"flatlm_format": 1, "stage": "", "data_name": "", "settings": {}}'
    )
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1, "tokens": 1, "seconds": 1, "val_loss/US$_to_$": 2}\n')
    call("plot", runs=tmp_path / "run", out=tmp_path / "plot.png")
    assert drawn == {r"val_loss/US\$_to_\$": [[[1], [2]]]}


def test_a_slow_last_step_is_not_shown_as_the_speed_of_a_run():
    speeds = [900, 800, 10]
    rows = [{"step": step, "tokens_per_second": speed} for step, speed in enumerate(speeds)]
    assert "| median tokens_per_second | 800 |" in plot.table([Curves("run", rows, {})], ["tokens_per_second"])


def test_a_single_validation_shows_the_spread_of_the_seeds():
    seeds = [Curves("run", [{"step": 300, "val_loss": loss}], {}) for loss in (3.0, 4.0, 5.0)]
    panel = Figure().add_subplot()
    plot._draw_experiment(panel, seeds, "step", "val_loss", "C0")
    (bar,) = panel.collections
    assert bar.get_segments()[0].tolist() == [[300, 3.0], [300, 5.0]]
