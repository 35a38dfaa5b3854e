import os
import random

import pytest
import torch
from helpers import TINY_RUN, TINY_SFT, call, write_rows
from hypothesis import settings

from common import vocabulary

# Seeded and quick: the same examples on every run.
settings.register_profile("flatlm", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("flatlm")


@pytest.fixture(autouse=True, scope="session")
def isolated(tmp_path_factory):
    """Keep the user's cache clean, and give each test process one thread, so that they can run side by side."""
    os.environ["FLATLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every command would compile flatlm anew
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """About 30 KB of sentences from a small grammar, which a tiny model learns in a few steps."""
    rng = random.Random(0)
    parts = [
        ["the cat", "a dog", "my café owner", "小明"],
        ["sees", "likes", "follows"],
        ["a bird.", "the sea!", "us."],
    ]
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text("\n".join(" ".join(map(rng.choice, parts)) for _ in range(1300)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def bpe(text_file):
    return vocabulary.train_bpe([text_file.read_text(encoding="utf-8")], 300)


@pytest.fixture(scope="session")
def base_run(tmp_path_factory, text_file):
    """A finished run that has learnt the grammar. Tests must not change it."""
    folder = tmp_path_factory.mktemp("base") / "run"
    call("pretrain", **TINY_RUN | {"max_steps": 80, "eval_every": 40, "save_every": 0}, data=text_file, out_dir=folder)
    return folder


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    """Sixty questions of different lengths, each answered by its subject."""
    answers = {"the cat": "a bird.", "a dog": "the sea!", "小明": "us."}
    rows = [
        {"prompt": who + " likes" * (i % 4), "response": answer} for i in range(20) for who, answer in answers.items()
    ]
    return write_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


@pytest.fixture(scope="session")
def chat_run(tmp_path_factory, base_run, chat_file):
    """`base_run` after it has learnt those answers. Tests must not change it."""
    folder = tmp_path_factory.mktemp("chat") / "run"
    call(
        "sft",
        **TINY_SFT | {"max_steps": 80, "lr": 0.01, "eval_every": 0, "save_every": 0},
        init_from=base_run,
        data=chat_file,
        out_dir=folder,
    )
    return folder


@pytest.fixture(scope="session")
def pair_file(tmp_path_factory):
    rows = [
        {"prompt": "us" + " sees" * (i % 5), "chosen": "the cat" + "." * (i % 3), "rejected": "a dog"}
        for i in range(60)
    ]
    return write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)
