"""Nested values that come as text: JSON, or Python's notation, as pandas and `datasets` write it into a CSV cell."""

import ast
import json
import re
import warnings
from typing import Any

_STRING = "|".join(rf"{quote}[^{quote}\\]*(?:\\.[^{quote}\\]*)*{quote}" for quote in "\"'")
_TOKEN = re.compile(rf"{_STRING}|array\(|,\s*dtype=[^)]*\)|[\w.+-]+|\S")
_OPENING, _CLOSING, _BETWEEN = ("[", "{", "("), ("]", "}", ")"), (",", ":")


def decode(text: str) -> Any:
    """Raises ValueError, with the reason. Nothing is executed."""
    try:
        return json.loads(text.strip() or "null")
    except json.JSONDecodeError as error:
        problem = error.msg
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # an unknown escape was not written by Python
            value = ast.literal_eval(_plain_python(text))
        return json.loads(json.dumps(value))  # this refuses sets, and the `...` with which numpy shortens an array
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(problem) from None


def _plain_python(text: str) -> str:
    """numpy leaves out the commas between an array's items, and wraps an inner one in `array(..., dtype=object)`."""
    tokens = ["("]
    for token in _TOKEN.findall(text):
        if token.startswith(",") and token.endswith(")"):
            token = ")"
        token = {"array(": "(", "nan": "None"}.get(token, token)
        after_value = tokens[-1] not in _OPENING + _BETWEEN
        if after_value and token not in _CLOSING + _BETWEEN:
            if tokens[1] not in _OPENING:
                raise ValueError("several values without brackets")
            tokens.append(",")
        tokens.append(token)
    source = "".join(tokens[1:])
    if source[:1] == "[" and source[-1:] != "]":
        raise ValueError("text after the list")
    return source
