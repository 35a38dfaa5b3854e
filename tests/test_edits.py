"""Edited code is what every script runs, and slips in it are named."""

import json
import re

import pytest
import torch
import warm
from edits import ATTEND, DROPOUT, EMBEDDING, MANUAL, MLP_INPUT, O_PROJ, OTHERS, Edit, after, apply, field
from helpers import TINY_RUN, TINY_SFT, call, flags, metrics, random_model, weights_bytes
from safetensors.torch import load_file

from common import hf, stand_in
from common.console import UserError

EDITS = MANUAL | OTHERS


def run_in(folder, *arguments, status=0):
    result = warm.run(arguments, folder)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture(scope="module")
def unedited(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("unedited") / "run"
    call("pretrain", **TINY_RUN, data=text_file, out_dir=folder)
    return folder


def test_the_stock_model_is_not_taken_for_an_edit_and_a_replaced_function_is(monkeypatch):
    config = random_model().config
    assert not stand_in.is_edited(config), f"set STOCK_DIGEST to {stand_in.DIGEST}"
    monkeypatch.setattr("model.MLP.forward", lambda self, x: x)
    assert stand_in.is_edited(config)


@pytest.mark.parametrize("name", EDITS)
def test_every_stage_honours_an_edit(tmp_path, text_file, chat_file, pair_file, unedited, name):
    edit = EDITS[name]
    apply(edit, tmp_path)
    data = {"text": str(text_file), "chats": str(chat_file), "pairs": str(pair_file)}
    job = {"edits_model": edit.file == "model.py", "settings": edit.settings, "is_qwen3": name == "A z-loss"} | data
    output = run_in(tmp_path, "tests/edited_stages.py", json.dumps(job))
    assert set(re.findall(r"(.*) is switched off", output)) == edit.slower
    assert not re.findall("warning: (?!.*switched off|a base model hardly).*", output)
    edited, plain = metrics(tmp_path / "pretrain"), metrics(unedited)
    assert edited[-1]["val_loss"] != plain[-1]["val_loss"] or edited[-1].keys() > plain[-1].keys()
    if name == "An average of the weights":  # so short a run's average lags behind
        assert edited[-1]["val_loss"] == edited[-1]["val_ema_loss"] < edited[3]["val_ema_loss"]
    else:
        assert edited[-1]["val_loss"] < edited[3]["val_loss"]


@pytest.mark.parametrize("name", ["A sliding window", "Exclusive attention", "A z-loss", "A second head"])
def test_a_common_edit_is_short(name):
    assert sum(len(set(new.splitlines()) - set(old.splitlines())) for old, new in MANUAL[name].changes) <= 10


def test_a_model_that_reads_its_target_is_stopped(tmp_path, text_file):
    apply(Edit("model.py", [after(DROPOUT, "        x = x - x.mean(dim=1, keepdim=True)\n")]), tmp_path)
    run = ["pretrain.py", *flags(**TINY_RUN, data=text_file, out_dir="run")]
    assert re.search("sees a later token.*check_model", run_in(tmp_path, *run, status=2))
    assert not (tmp_path / "run/metrics.jsonl").exists()
    run_in(tmp_path, *run, "--check_model=False")


def test_an_idle_weight_is_named_and_an_unsaved_one_stops_the_run(tmp_path, text_file):
    run = ["pretrain.py", *flags(**TINY_RUN, data=text_file, out_dir="run")]
    apply(Edit("model.py", [after(O_PROJ, "        self.spare = Linear(3, 3)\n")]), tmp_path / "idle")
    assert "no gradient reaches model.layers.*.self_attn.spare.weight" in run_in(tmp_path / "idle", *run)
    added = "        self.listed = [Linear(head_dim, head_dim)]\n"
    apply(Edit("model.py", [after(O_PROJ, added), after(ATTEND, "        y = self.listed[0](y)\n")]), tmp_path)
    assert "would lose model.layers.*.self_attn.listed.*.weight" in run_in(tmp_path, *run, status=2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "change", [("F.silu(", "F.relu("), ("return key <= query", "return (key <= query) & (query - key < 20)")]
)
def test_other_code_neither_resumes_nor_scores_nor_samples_a_run(tmp_path, text_file, capsys, change):
    apply(Edit("model.py", [change]), tmp_path)
    run = TINY_RUN | {"data": text_file, "out_dir": tmp_path / "run"}
    run_in(tmp_path, "pretrain.py", *flags(**run))
    model = {"init_from": tmp_path / "run"}
    for script, settings in [("eval", model), ("generate", model), ("pretrain", run | {"max_steps": 14})]:
        with pytest.raises(UserError, match="computes something else.*source.*allow_changed_code"):
            call(script, **settings)
    assert not list(tmp_path.glob("run/source/resumed-*")) and metrics(tmp_path / "run", "step")[-1] == 12
    assert json.loads((tmp_path / "run/training-meta.json").read_text())["finished"]
    call("eval", **model, allow_changed_code=True)
    call("pretrain", **TINY_SFT, **model, seq_len=32, data=text_file, out_dir=tmp_path / "new")

    with (tmp_path / "model.py").open("a") as file:  # a further edit that computes the same
        file.write("SCALE = 2\n")
    scored = json.loads(re.findall(r"{.*}", run_in(tmp_path, "eval.py", "--init_from=run", "--dtype=float32"))[-1])
    assert scored["loss"] == pytest.approx(metrics(tmp_path / "run", "val_loss")[-1], rel=1e-4)


def test_a_stock_run_is_not_scored_by_an_edit(tmp_path, base_run):
    apply(Edit("model.py", [("return key <= query", "return (key <= query) & (query - key < 20)")]), tmp_path)
    assert "computes something else" in run_in(tmp_path, "eval.py", f"--init_from={base_run}", status=2)


def test_a_ramp_a_window_schedule_and_a_hook_in_the_loop_hold_and_resume(tmp_path, text_file):
    changes = [
        (
            "            places = run.take(batch_size_at(step, run.total_steps, cfg))\n",
            "            places = run.take(2 if step <= 5 else cfg.batch_size)\n"
            "            print('PLACES', *places)\n"
            "            if step == 3:\n"
            "                model.config.sliding_window = 4\n",
        ),
        (
            "    with Run(",
            "    model.lm_head.register_forward_hook(lambda head, x, y: print('HOOK') if head.training else None)\n"
            "    with Run(",
        ),
    ]
    apply(Edit("pretrain.py", changes), tmp_path)
    run = TINY_RUN | {"data": text_file, "sampled_softmax": 1, "schedule": "constant"}
    output = run_in(tmp_path, "pretrain.py", *flags(**run, out_dir="whole"))
    places = " ".join(re.findall("PLACES (.*)", output)).split()
    assert places == [str(place) for place in range(5 * 2 + 7 * 6)] and output.count("HOOK") == 12
    assert config_of(tmp_path / "whole")["sliding_window"] == 4
    for steps in (4, 12):
        run_in(tmp_path, "pretrain.py", *flags(**run | {"max_steps": steps}, out_dir="broken"))
    assert weights_bytes(tmp_path / "broken") == weights_bytes(tmp_path / "whole")


def test_an_edit_that_computes_the_same_is_still_qwen3_and_a_finished_run_says_that_it_changed(tmp_path, text_file):
    apply(Edit("model.py", [("F.silu(self.gate_proj(x))", "(g := self.gate_proj(x)) * g.sigmoid()")]), tmp_path)
    run = ["pretrain.py", *flags(**TINY_RUN, data=text_file, out_dir="run")]
    run_in(tmp_path, *run)
    assert config_of(tmp_path / "run")["model_type"] == "qwen3"
    with (tmp_path / "model.py").open("a") as file:
        file.write("SCALE = 2\n")
    output = run_in(tmp_path, *run)
    assert "warning: model.py changed" in output and "is finished" in output


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_new_field_is_set_on_a_trained_model(tmp_path, base_run, chat_file, lora_rank):
    gain = "        self.gain = nn.Parameter(torch.full([1], 0.5)) if config.gain else 1\n"
    changes = [field("gain: bool = False"), after(EMBEDDING, gain), after(DROPOUT, "        x = x * self.gain\n")]
    apply(Edit("model.py", changes), tmp_path)
    settings = TINY_SFT | {"init_from": base_run, "data": chat_file, "lora_rank": lora_rank}
    output = run_in(tmp_path, "sft.py", *flags(**settings, gain=True, out_dir="run"))
    assert re.search("new parameters start fresh.*model.gain", output)
    assert 0 < abs(load_file(tmp_path / "run/model.safetensors")["model.gain"] - 0.5) < 0.1
    assert config_of(tmp_path / "run").items() >= {"gain": True, "model_type": "flatlm"}.items()
    with pytest.raises(Exception, match="has the field 'gain', which this model.py lacks"):
        hf.load(str(tmp_path / "run"), torch.device("cpu"))


def test_names_choose_neither_optimizer_nor_start(tmp_path, text_file):
    added = "        self.embed_gate_bias = Linear(config.dim, config.dim, bias=False)\n"
    line = "        self.self_attn = Attention(config, index)\n"
    changes = [
        after(line, added),
        (MLP_INPUT, "        y = self.embed_gate_bias(self.mlp(self.post_attention_layernorm(x)))\n"),
    ]
    apply(Edit("model.py", changes), tmp_path)
    output = run_in(tmp_path, "pretrain.py", *flags(**TINY_RUN, data=text_file, out_dir="run"))
    assert re.search(r"muon at [\d.]+, decay [\d.]+: .*embed_gate_bias", output)


def test_a_break_writes_the_model_and_lost_state_is_named(tmp_path, text_file):
    changes = [
        after("    teacher = build.load_teacher(plan)\n", "    extra = torch.nn.Linear(2, 2)\n"),
        ("            if run.due(", "            if step == 6:\n                break\n            if run.due("),
    ]
    apply(Edit("pretrain.py", changes), tmp_path)
    output = run_in(tmp_path, "pretrain.py", *flags(**TINY_RUN, data=text_file, out_dir="run"))
    assert "run.keep(extra=extra)" in output and "finished 6 steps" in output
    assert metrics(tmp_path / "run", "step")[-1] == 6 and (tmp_path / "run/model.safetensors").exists()


def test_a_dict_is_kept_or_named(tmp_path, text_file):
    loop = "        for step in run.steps():\n"
    counting = (
        "        counts, lost = {}, {}\n        run.keep(counts=counts)\n"
        f"{loop}            counts['n'] = lost['n'] = counts.get('n', torch.zeros(())) + 1\n"
        "            run.record(counted=counts['n'].item())\n"
    )
    apply(Edit("pretrain.py", [(loop, counting)]), tmp_path)
    for steps in (4, 8):
        output = run_in(tmp_path, "pretrain.py", *flags(**TINY_RUN | {"max_steps": steps}, data=text_file))
    assert re.findall(r"checkpoints lack `(\w+)`", output) == ["lost"]
    assert metrics(tmp_path / "out/run", "counted") == list(range(1, 9))


def test_dropout_that_stays_on_is_named(tmp_path, text_file):
    apply(Edit("model.py", [after(DROPOUT, "        x = F.dropout(x, 0.1)\n")]), tmp_path)
    assert "training=self.training" in run_in(tmp_path, "pretrain.py", *flags(**TINY_RUN, data=text_file), status=2)


def test_an_edit_that_acts_only_on_long_texts_loses_the_cache(tmp_path, base_run):
    late = "        x = x + F.pad(x, (0, 0, 28, 0))[:, : x.size(1)]\n"
    apply(Edit("model.py", [after(DROPOUT, late)]), tmp_path)
    assert "KV cache is switched off" in run_in(
        tmp_path, "generate.py", f"--init_from={base_run}", "--allow_changed_code"
    )


def test_added_positions_are_explained_and_the_advice_works(tmp_path, base_run, chat_file):
    call_line = "        x, routings = self.model(self.embed(inputs), packing, cache)  # (B, T, D)\n"
    registers = (
        "        extra = 0 if cache and cache.length else 2\n"
        "        x, routings = self.model(F.pad(self.embed(inputs), (0, 0, extra, 0), value=1), packing, cache)\n"
        "        x = x[:, extra:]\n"
    )
    run = ["sft.py", *flags(**TINY_SFT, init_from=base_run, data=chat_file)]
    apply(Edit("model.py", [(call_line, registers)]), tmp_path / "first")
    assert "`packing = None`" in run_in(tmp_path / "first", *run, status=2)
    apply(Edit("model.py", [(call_line, "        packing = None\n" + registers)]), tmp_path / "mended")
    assert "packing is switched off" in run_in(tmp_path / "mended", *run)
