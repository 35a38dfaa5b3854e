"""A task that a tiny model can learn on a CPU: sums of four digits, such as 3+9+0+7=19."""

import itertools
import random
from collections.abc import Iterator

from common import files

HELD_OUT = 1000


def _problems() -> list[dict[str, str]]:
    terms = list(itertools.product(range(10), repeat=4))
    random.Random(0).shuffle(terms)
    return [{"prompt": "+".join(map(str, four)) + "=", "answer": str(sum(four))} for four in terms]


def training_problems() -> Iterator[dict[str, str]]:
    yield from _problems()[HELD_OUT:]


def held_out_problems() -> Iterator[dict[str, str]]:
    """Problems that appear in no stage's training data."""
    yield from _problems()[:HELD_OUT]


# As a recipe's val_data, the sums would also validate a user's own --data.
training_problems.validation = held_out_problems  # type: ignore[attr-defined]


def worked_examples() -> str:
    """A file of the training problems with their answers, for pretraining."""
    text = "text\n" + "".join(f"{row['prompt']}{row['answer']}\n" for row in training_problems())
    folder = files.cached(None, f"sums-{files.digest(text)}", lambda draft: (draft / "sums.csv").write_text(text))
    return str(folder / "sums.csv")
