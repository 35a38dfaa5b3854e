"""Calling the user's function that scores completions, and saying what is wrong with its answer."""

import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from common.console import SharedError, UserError, excerpt
from common.parallel import World

Reward = Callable[..., Sequence[float]]  # (prompts, completions, **columns)
Rewards = Reward | list[Reward] | None


def by_name(given: Rewards) -> dict[str, Reward]:
    """The functions of a `reward` setting. Those that lack a name of their own go by their number."""
    if not given:
        return {}
    functions = given if isinstance(given, list) else [given]
    names = [getattr(function, "__name__", "") for function in functions]
    is_own = [name.isidentifier() and names.count(name) == 1 for name in names]
    return {names[i] if is_own[i] else str(i + 1): function for i, function in enumerate(functions)}


def weights_of(given: Rewards, weights: list[float] | None) -> list[float]:
    count = len(by_name(given))
    if weights is not None and len(weights) != count:
        raise UserError(f"reward_weights has {len(weights)} numbers, but there are {count} reward functions")
    return [1.0] * count if weights is None else weights


def score(
    given: Rewards, label: str, prompts: list, texts: list[str], columns: dict, world: World
) -> dict[str, list[float]]:
    """Each function's scores of this process's completions. If one fails anywhere, all processes stop together."""
    functions, scores = by_name(given), {}
    for name, function in functions.items():
        scores[name], problem = _try(function, prompts, texts, columns) if prompts else ([], None)
        if problems := world.gather([problem] if problem else []):
            raise SharedError(f"{label} {name} {problems[0]}" if len(functions) > 1 else f"{label} {problems[0]}")
    return scores


def _call_by_name(function: Reward, prompts: list[Any], texts: list[str], columns: dict) -> Sequence[float]:
    """Pass what the function asks for by name, as TRL does. If it names the first two otherwise, they go by place."""
    parameters = inspect.signature(function).parameters
    named = [name for name, one in parameters.items() if one.kind != one.VAR_KEYWORD]
    arguments = columns | {"prompts": prompts, "completions": texts}
    placed = []
    if named[:1] != ["completions"] and set(named[:2]) - arguments.keys():
        placed = [arguments.pop("prompts"), arguments.pop("completions")]
    takes_any = len(named) < len(parameters)
    return function(*placed, **{name: value for name, value in arguments.items() if takes_any or name in named})


def _try(function: Reward, prompts: list[Any], texts: list[str], columns: dict) -> tuple[list[float], str | None]:
    try:
        returned = _call_by_name(function, prompts, texts, columns)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return [], f"raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
    try:
        scores = [float(score) for score in returned]
    except (TypeError, ValueError):
        return [], f"must return a list of numbers, not {excerpt(returned)}"
    if len(scores) != len(texts):
        return [], f"returned {len(scores)} rewards for {len(texts)} completions"
    for score, text in zip(scores, texts, strict=True):
        if not math.isfinite(score):
            return [], f"returned {score} for the completion {excerpt(text)}"
    return scores, None
