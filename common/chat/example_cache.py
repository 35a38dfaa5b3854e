"""Keeping the examples of large chat files in the cache, so that a second run need not read the rows again."""

import datetime
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common import files, finding
from common.cache import cached
from common.chat.chat import Chat
from common.chat.examples import Examples, ExampleSettings
from common.chat.template import named_templates
from common.inputs import code_files
from common.tables.records import Row
from common.tables.rows import RowSource, name_of

MIN_BYTES = 2_000_000  # of all the files. Less data is read in seconds, and would only clutter the cache


def read(
    kind: type[Examples], rows: Callable[[], Iterator[Row]], data: RowSource, split: finding.Split, chat: Chat, cfg: Any
) -> Examples:
    """`rows` gives the rows of this split of `data`."""
    name = name_of(data)
    paths = [] if callable(data) else finding.select(finding.as_list(data), cfg.encoding, cfg.split(split)).files
    if chat.gallery or sum(path.stat().st_size for path in paths) < MIN_BYTES:
        return kind(rows(), name, chat, cfg)
    digests = {str(path): files.file_digest(path) for path in paths}
    key = files.digest([kind.__name__, digests, _reading(chat, cfg)])
    fresh: list[Examples] = []

    def fill(folder: Path) -> None:
        fresh.append(kind(rows(), name, chat, cfg))
        fresh[0].save(folder)

    folder = cached(cfg.cache_dir, f"examples-{key}", fill)
    if fresh:
        return fresh[0]
    next(rows(), None)  # so that the readers give their notices, such as of files that are passed over
    return kind.load(folder, name, chat, cfg)


def _reading(chat: Chat, cfg: Any) -> list[Any]:
    """Everything besides the data that decides the examples. The code counts too, since users edit it."""
    tokenizer = chat.tokenizer
    settings = {name: getattr(cfg, name) for name in [*ExampleSettings().values(), "encoding"]}
    sources = [chat.template.source, *named_templates(tokenizer).values()]
    today = any("strftime_now" in source for source in sources) and str(datetime.date.today())
    code = [files.file_digest(path) for name, path in sorted(code_files().items()) if name.parent.name == "common"]
    return [settings, sources, today, tokenizer.fingerprint, tokenizer.special, tokenizer.config, code]
