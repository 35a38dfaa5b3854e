"""A tiny job for every stage, to be run on any device and compared with the CPU's result."""

import contextlib
import functools
import io
import json
import random
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from helpers import TINY_RL, TINY_RUN, TINY_SFT, call, metrics, write_rows

from common import hf, sampling


class Job(NamedTuple):
    script: str
    settings: dict  # a value such as "@chat_run" names one of the inputs below


# Every step has three micro-batches or more. Validation and samples come after the last.
STEPS = {"max_steps": 2, "batch_size": 6, "micro_batch_size": 2, "eval_every": 0, "save_every": 0}
STEPS |= {"sample_prompts": ["the", "a dog sees"], "max_new_tokens": 3}
TEXT = TINY_RUN | STEPS | {"data": "@text_file", "val_tokens": 128}
CHATS = TINY_SFT | STEPS | {"data": "@chat_file", "init_from": "@base_run"}
ROLLOUTS = TINY_RL | STEPS | {"config": "@reward", "data": "@chat_file", "init_from": "@chat_run"}
ROLLOUTS |= {"max_new_tokens": 4, "lr": 1e-3, "val_fraction": 0.04}
T5 = {"dim": 32, "n_layer": 2, "n_decoder_layer": 1, "n_head": 2, "vocab_size": 300, "dropout": 0, "log_every": 1}
T5 |= STEPS | {"data": "@translations", "val_fraction": 0.02, "sample_prompts": ["cat sees"]}
GREEDY = {"temperature": 0, "max_new_tokens": 8}

TRAINING = {
    "dense": Job("pretrain", TEXT),
    "moe": Job("pretrain", TEXT | {"n_experts": 4}),
    "distillation": Job("pretrain", TEXT | {"teacher": "@base_run", "activation_checkpointing": True}),
    "sft": Job("sft", CHATS),
    "lora": Job("sft", CHATS | {"lora_rank": 2}),  # it also trains the rows of the chat markers
    "vision": Job("sft", CHATS | {"data": "@pictures", "vision_tower": "@tower", "image_tokens": 2}),
    "dpo": Job("dpo", CHATS | {"data": "@pair_file", "init_from": "@chat_run"}),
    "grpo": Job("grpo", ROLLOUTS | {"batch_size": 3, "group_size": 2}),
    "ppo": Job("ppo", ROLLOUTS | {"ppo_epochs": 1, "minibatches": 1}),
    "t5": Job("seq2seq", T5),
}
GENERATION = {
    "one_prompt": Job("generate", GREEDY | {"init_from": "@chat_run", "prompt": "a dog likes"}),
    "batched_prompts": Job("generate", GREEDY | {"init_from": "@chat_run", "prompts": ["the cat likes likes", "小明"]}),
    "t5_beams": Job("generate", {"init_from": "@t5_run", "prompts": ["cat", "dog sea"], "num_beams": 2}),
}
EVALUATION = {
    "eval_text": Job("eval", {"init_from": "@base_run"}),
    "eval_chat": Job("eval", {"init_from": "@chat_run", "data": "@other_chats"}),
    "eval_choice": Job("eval", {"init_from": "@base_run", "data": "@choices"}),
}
JOBS = TRAINING | GENERATION | EVALUATION
COMPARED = ("loss", "val_loss", "grad_norm", "reward", "entropy")


def reward(folder):
    path = folder / "reward.py"
    path.write_text("def reward(prompts, completions, **_):\n    return [sum(x.encode()) % 7 for x in completions]\n")
    return path


def other_chats(folder):
    """Answers that `chat_run` has not learnt: a loss near zero would be all rounding."""
    rows = [{"prompt": "us" + " sees" * (i % 4), "response": "the cat" + " likes" * (i % 3)} for i in range(24)]
    return write_rows(folder / "chats.jsonl", rows)


def choices(folder):
    options = [" sees a bird.", " us cat the sees a dog"]
    rows = [{"query": query, "choices": options, "gold": i % 2} for i, query in enumerate(["the cat", "a dog", "小明"])]
    return write_rows(folder / "choices.jsonl", rows)


def translations(folder):
    words, rng = {"cat": "猫", "dog": "狗", "sees": "看", "sea": "海"}, random.Random(0)
    sources = [rng.choices(list(words), k=rng.randint(1, 3)) for _ in range(200)]
    rows = [{"source": " ".join(source), "target": " ".join(map(words.get, source))} for source in sources]
    return write_rows(folder / "pairs.jsonl", rows)


def t5_run(folder):
    """Trained until rounding cannot change its likeliest translation."""
    longer = {"max_steps": 80, "batch_size": 32, "micro_batch_size": 32, "data": translations(folder)}
    call("seq2seq", **T5 | longer, device="cpu", out_dir=folder / "run")
    return folder / "run"


def pictures(folder):
    image = pytest.importorskip("PIL.Image")
    rows = [{"prompt": "us", "response": "the cat"}]
    for colour, answer in {"red": "a bird.", "blue": "the sea!"}.items():
        image.new("RGB", (20, 12), colour).save(folder / f"{colour}.png")
        rows.append({"image": f"{colour}.png", "prompt": "the cat", "response": answer})
    return write_rows(folder / "rows.jsonl", rows * 8)


def tower(folder):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model("dinov2", **shape, image_size=16, patch_size=4)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


INPUTS = {make.__name__: make for make in (reward, other_chats, choices, translations, t5_run, pictures, tower)}


def scripted_sampling(stop_id):
    """Devices draw different random numbers, and greedy rollouts would all have the advantage 0."""
    real_pick = sampling.pick

    def pick(logits, seen, *args):
        real_pick(logits, seen, *args)  # so that a wrong generator still fails
        # A token follows from its row alone, because a GPU writes on for a while after the rows have stopped.
        earlier_copies = (seen[:, None] == seen).all(dim=2).long().tril(-1).sum(dim=1)
        numbers = seen.sum(dim=1) + earlier_copies
        return torch.where(numbers % 11 == 10, stop_id, 70 + numbers % 20)

    return mock.patch.object(sampling, "pick", pick)


class Result(NamedTuple):
    values: dict  # each metric's curve, the scores, or the text
    notices: str


class Stages:
    """Runs jobs. An input is one of `INPUTS` or a fixture, and is made when a job first needs it."""

    def __init__(self, request, folders):
        self.request = request
        self.folders = folders
        self.input = functools.cache(self.input)
        self.on_cpu = functools.cache(self.on_cpu)

    def input(self, name):
        return INPUTS[name](self.folders.mktemp(name)) if name in INPUTS else self.request.getfixturevalue(name)

    def on_cpu(self, name):
        """Call it before a pretend GPU is switched on, since it also makes the job's inputs."""
        return self.run(name, device="cpu", dtype="float32")

    def run(self, name, **changes):
        job = JOBS[name]
        settings = job.settings | changes
        for key, value in settings.items():
            if isinstance(value, str) and value.startswith("@"):
                settings[key] = self.input(value[1:])
        configs = [settings.pop("config")] if "config" in settings else []
        if name in TRAINING:
            settings.setdefault("out_dir", self.folders.mktemp(name) / "run")
        if name == "vision":  # or the tower would run only once, on the CPU
            settings["cache_dir"] = self.folders.mktemp("cache")
        tokens = contextlib.nullcontext()
        if job.script in ("grpo", "ppo"):
            tokens = scripted_sampling(hf.find(str(settings["init_from"])).tokenizer.eos_id)

        out, errors = io.StringIO(), io.StringIO()
        with tokens, contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
            call(job.script, *configs, **settings)
        if name in TRAINING:
            values = {key: curve for key in COMPARED if (curve := metrics(settings["out_dir"], key))}
        elif name in EVALUATION:
            values = json.loads(out.getvalue().splitlines()[-1])
            values["confusions"] = str(values.get("confusions"))  # pytest.approx takes no nested lists
        else:
            values = {"text": out.getvalue()}
        return Result(values, out.getvalue() + errors.getvalue())

    def assert_follows_the_cpu(self, name, result, tolerance):
        assert "is switched off" not in result.notices
        expected = self.on_cpu(name).values
        assert result.values.keys() == expected.keys()
        for key, value in expected.items():
            if not isinstance(value, str):  # a policy's loss is a difference, and lies near zero
                value = pytest.approx(value, rel=tolerance, abs=tolerance / 10)
            assert result.values[key] == value, key
