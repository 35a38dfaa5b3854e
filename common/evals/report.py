"""What eval.py found: the scores with their errors, each row's result, and a comparison of two models."""

import itertools
import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from common.console import excerpt
from common.evals.comparison import markdown
from common.files import Json

_SHOWN_ROWS, _COLUMN = 5, 48
_LEGEND = """± is one standard error. A difference of less than two of them may be chance.
An accuracy comes with its 95% interval, and the number of rows that it is taken over.
Where all rows agree, its error is the one that a single dissenting row would give."""


@dataclass
class Report:
    scores: Json
    rows: list[Json] = field(default_factory=list)
    terms: dict[str, np.ndarray] = field(default_factory=dict)  # for each score, a term for each row; it is their mean
    replies: list = field(default_factory=list)  # of a base to general prompts, from which drift is measured
    general: list[tuple[str, str, str]] = field(default_factory=list)  # prompts, with the base's answer and ours

    def add(self, where: str, prompt: Any, expected: Any, completion: Any, score: float | None, **more: Any) -> None:
        """`stopped` stays None where the model writes no reply."""
        row = {"row": where, "prompt": prompt, "expected": expected, "completion": completion, "score": score}
        self.rows.append(row | {"stopped": None} | more)

    def mean(self, name: str, sums: ArrayLike, counts: ArrayLike = 1) -> None:
        """A mean over rows or, with `counts`, over their tokens. Either way, the rows are the independent draws."""
        sums, counts = np.broadcast_arrays(np.asarray(sums, float), counts)
        mean = float(sums.sum() / counts.sum())
        self.terms[name] = mean + (sums - mean * counts) / counts.mean()
        is_accuracy = "accuracy" in name or (name == "metric" and set(sums) <= {0, 1})
        self.scores |= {name: mean, f"{name}_stderr": standard_error(self.terms[name], is_accuracy)}
        if is_accuracy:
            self.scores |= {f"{name}_count": len(sums), f"{name}_interval": wilson(mean, len(sums))}

    def pairs(self, base: "Report") -> list[tuple[dict, dict]]:
        """Each row with the base's, or none: with another tokenizer, a text falls into other windows."""
        ours, theirs = ([(row["row"], row["expected"]) for row in side.rows] for side in (self, base))
        return list(zip(self.rows, base.rows, strict=True)) if ours == theirs else []


def standard_error(terms: np.ndarray, is_accuracy: bool) -> float | None:
    """Rows that all agree do not make an accuracy certain. It gets the error that one dissenting row would give."""
    if len(terms) < 2:
        return None
    if is_accuracy and np.ptp(terms) < 1e-9:
        return 1 / len(terms)
    return float(terms.std(ddof=1)) / math.sqrt(len(terms))


def wilson(share: float, count: int, z: float = 1.96) -> list[float]:
    """The 95% interval of a proportion (Wilson 1927), which also holds for few rows, and near 0 and 1."""
    centre = share * count + z**2 / 2
    radius = z * math.sqrt(share * (1 - share) * count + z**2 / 4)
    return [round(end / (count + z**2), 6) for end in (centre - radius, centre + radius)]


def table(sides: dict[str, Report], same_tokens: bool = True) -> str:
    """Markdown, of one model or of two. With two, the last column is the second's lead."""
    *others, last = sides.values()
    rows = [["metric", *sides, *["difference"] * len(others)]]
    for name, value in last.scores.items():
        is_shared = all(name in other.scores for other in others)
        if isinstance(value, float) and not name.endswith("_stderr") and is_shared:
            cells = [_cell(side.scores, name) for side in sides.values()]
            rows.append([name, *cells, *(_difference(last, other, name, same_tokens) for other in others)])
    lines = [markdown(rows), "", _LEGEND]
    for expected, written, count in last.scores.get("confusions", []):
        lines.append(f"{[*sides][-1]}: {count:,} x {excerpt(written)} in place of {excerpt(expected)}")
    return "\n".join(lines)


def _difference(tuned: Report, base: Report, name: str, same_tokens: bool) -> str:
    """Its error comes from the rows' own differences, since both models saw the same."""
    if name == "loss" and not same_tokens:
        return "none: the tokenizers differ"
    if name == "loss" and base.scores.get("truncated") != tuned.scores.get("truncated"):
        return "none: the rows were cut differently. Give --seq_len"
    error = None
    if name in base.terms and tuned.pairs(base):
        error = standard_error(tuned.terms[name] - base.terms[name], f"{name}_count" in tuned.scores)
    return f"{tuned.scores[name] - base.scores[name]:+.3f}" + (f" ± {error:.3f}" if error else "")


def _cell(scores: Json, name: str) -> str:
    if interval := scores.get(f"{name}_interval"):
        return f"{scores[name]:.3f} ({interval[0]:.2f} to {interval[1]:.2f}, of {scores[f'{name}_count']:,})"
    error = scores.get(f"{name}_stderr")
    return f"{scores[name]:.3f}" + (f" ± {error:.3f}" if error else "")


def side_by_side(tuned: Report, base: Report) -> str:
    """A few rows, evenly spread and not chosen by their scores, and then a few general prompts."""
    pairs = tuned.pairs(base)
    pairs = pairs[:: max(1, len(pairs) // _SHOWN_ROWS)][:_SHOWN_ROWS]
    rows = [(ours["prompt"], ours["expected"], theirs["completion"], ours["completion"]) for ours, theirs in pairs]
    rows += [(prompt, None, theirs, ours) for prompt, theirs, ours in tuned.general]
    return "\n".join(
        shown(prompt, expected, {"base": theirs, "tuned": ours}) for prompt, expected, theirs, ours in rows
    )


def shown(prompt: Any, expected: str | None, answers: dict[str, str]) -> str:
    """A prompt, with two models' answers in columns."""
    lines = [f"prompt:   {_short(prompt if isinstance(prompt, str) else prompt[-1]['content'])}"]
    lines += [f"expected: {_short(expected)}"] if expected else []
    texts = (f"{name}: {text}" for name, text in answers.items())
    columns = (textwrap.wrap(text, _COLUMN, max_lines=6, placeholder=" ...") for text in texts)
    lines += [f"  {a:{_COLUMN}} | {b}".rstrip() for a, b in itertools.zip_longest(*columns, fillvalue="")]
    return "\n".join(lines) + "\n"


def _short(value: str) -> str:
    text = " ".join(value.split())
    return text if len(text) <= 200 else f"{text[:100]} ... {text[-95:]}"
