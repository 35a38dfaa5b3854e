"""What eval.py found in each row: as a JSONL file, and as a comparison of two models."""

import itertools
import json
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common import files, finding
from common.console import UserError
from common.evals.tasks import mean_and_error

_KEYS = {"row", "prompt", "expected", "completion", "score"}
_SHOWN_ROWS, _COLUMN = 5, 48


@dataclass
class Details:
    rows: list[dict[str, Any]] = field(default_factory=list)
    values: dict[str, list[float]] = field(default_factory=dict)  # for each metric, terms whose mean it is

    def add(self, where: str, prompt: Any, expected: Any, completion: Any, score: float | None, **more: Any) -> None:
        row = {"row": where, "prompt": prompt, "expected": expected, "completion": completion, "score": score}
        self.rows.append(row | more)

    def mean(self, name: str, values: list[float]) -> dict[str, float | None]:
        self.values[name] = values
        return mean_and_error(name, values)

    def ratio(self, name: str, sums: Any, counts: Any) -> dict[str, float | None]:
        """A mean over tokens. Its standard error takes rows, not tokens, as the independent draws."""
        mean = sums.sum() / counts.sum()
        return self.mean(name, (mean + (sums - mean * counts) / counts.mean()).tolist())


def check_out(out: Path, data: list[Path]) -> None:
    """Refuse to replace anything but an earlier output, such as the model or a config, even through a link."""
    if out.is_dir() or not out.parent.is_dir():
        raise UserError(f"out={out} must name a file in a folder that exists")
    if not out.exists():
        return
    if any(map(out.samefile, data)):
        raise UserError(f"out={out} would overwrite the data")
    with out.open("rb") as file:
        start = file.readline(finding.MAX_ROW)
    if start and not _is_ours(start):
        raise UserError(f"out={out} exists, and is no earlier output of eval.py. Choose another name")


def _is_ours(line: bytes) -> bool:
    if re.match(rb'\{"source": ".*", "output": ".*", "references": \[', line):
        return True
    with suppress(ValueError, AttributeError, RecursionError):
        return json.loads(line).keys() >= _KEYS
    return False


def write(out: Path, details: Details, base: Details | None) -> None:
    rows = details.rows
    if base and _are_paired(details, base):
        others = ({"base_completion": row["completion"], "base_score": row["score"]} for row in base.rows)
        rows = [row | other for row, other in zip(rows, others, strict=True)]
    files.write_rows(out, rows)


def _are_paired(details: Details, base: Details) -> bool:
    """With another tokenizer, a text falls into other windows, and other rows may be too long."""
    ours, theirs = ([(row["row"], row["expected"]) for row in side.rows] for side in (details, base))
    return ours == theirs


def table(scores: dict[str, Any], details: Details, base_scores: dict[str, Any], base: Details) -> str:
    """Markdown. The error of a difference comes from the rows' own differences, since both models saw the same."""
    lines = ["| metric | base | tuned | difference |", "|---|---|---|---|"]
    for name, value in scores.items():
        if not isinstance(value, float) or name.endswith("_stderr") or name not in base_scores:
            continue
        difference = {name: value - base_scores[name]}
        ours, theirs = details.values.get(name, []), base.values.get(name, [])
        if ours and len(ours) == len(theirs) and _are_paired(details, base):
            difference = mean_and_error(name, [a - b for a, b in zip(ours, theirs, strict=True)])
        cells = [name, _cell(base_scores, name), _cell(scores, name), _cell(difference, name, "+")]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", "± is one standard error. A difference of less than two of them may be chance."])


def _cell(scores: dict[str, Any], name: str, sign: str = "") -> str:
    error = scores.get(f"{name}_stderr")
    return f"{scores[name]:{sign}.3f}" + (f" ± {error:.3f}" if error is not None else "")


def side_by_side(details: Details, base: Details) -> str:
    """A few rows, evenly spread and not chosen by their scores."""
    if not _are_paired(details, base):
        return ""
    pairs = [pair for pair in zip(details.rows, base.rows, strict=True) if pair[0]["prompt"]]
    blocks = []
    for ours, theirs in pairs[:: max(1, len(pairs) // _SHOWN_ROWS)][:_SHOWN_ROWS]:
        lines = [f"prompt:   {_short(ours['prompt'])}", f"expected: {_short(ours['expected'])}"]
        columns = (_wrapped(f"base: {theirs['completion']}"), _wrapped(f"tuned: {ours['completion']}"))
        lines += [f"  {a:{_COLUMN}} | {b}".rstrip() for a, b in itertools.zip_longest(*columns, fillvalue="")]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _short(value: Any) -> str:
    text = " ".join(str(value[-1]["content"] if _is_turns(value) else value).split())
    return text if len(text) <= 200 else f"{text[:100]} ... {text[-95:]}"


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[-1], dict)


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _COLUMN, max_lines=6, placeholder=" ...")
