import os
import random

import pytest
import torch
from hypothesis import settings

# Seeded and quick: the same examples on every run.
settings.register_profile("flatlm", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("flatlm")


@pytest.fixture(autouse=True, scope="session")
def isolated(tmp_path_factory):
    """Keep the user's cache clean, and give each test process one thread, so that they can run side by side."""
    os.environ["FLATLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """About 30 KB of sentences from a small grammar, which a tiny model learns in a few steps."""
    rng = random.Random(0)
    parts = [["the cat", "a dog", "my café owner", "小明"], ["sees", "likes", "follows"], ["a bird.", "the sea!", "us."]]
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text("\n".join(" ".join(map(rng.choice, parts)) for _ in range(1300)), encoding="utf-8")
    return path
