"""Data sets by name, as `hf:org/name:subset:split`. Each is copied into the cache once, and then read as files."""

import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import files
from common.console import UserError, library, notice, progress
from common.finding import as_list
from common.settings import TextSettings

_PREFIX = "hf:"
_BYTES_PER_TOKEN = 5  # more than tokenizers reach on prose. What is too much is cut off when the text is encoded


def rows(name: str, use: str, cache_dir: str | None) -> str:
    """A folder with the split that is named or, failing that, those that suit `use`: train, validation or test."""

    def fill(folder: Path) -> None:
        loaded = _load(name, streaming=False)
        splits = loaded if isinstance(loaded, dict) else {use: loaded}
        for stem, split in _choose_splits(name, list(splits), use).items():
            splits[split].to_parquet(folder / f"{stem}.parquet")

    return _cached(name, [use], cache_dir, fill)


def text(name: str, use: str, text_field: str, tokens: int | None, cache_dir: str | None) -> str:
    """A folder with as much of the text as `tokens` need. Of a whole split, nothing beyond that is downloaded."""

    def fill(folder: Path) -> None:
        split = _parts(name)[2]
        stream = _load(name, streaming=not re.search(r"[\[+]", split))  # `datasets` streams no slice or sum of splits
        if isinstance(stream, dict):
            stream = stream[_choose_splits(name, list(stream), use)[use]]
        if not tokens:
            notice(f"downloading all of {name}. --data_tokens=N stops after N tokens")
        _write_text(_documents(name, stream, text_field, tokens), text_field, folder / f"{use}.parquet")

    return _cached(name, [use, text_field, tokens], cache_dir, fill)


def _parts(name: str) -> list[str]:
    """The repository, the subset and the split. A split may hold a colon itself, as in train[:1000]."""
    return [*name.removeprefix(_PREFIX).split(":", 2), "", ""][:3]


def _cached(name: str, options: list[Any], cache_dir: str | None, fill: Any) -> str:
    """A copy is kept for good, so a resumed run gets the same rows. Only a local repository is checked for changes."""
    repository = Path(_parts(name)[0]).expanduser()
    local = sorted(path for path in repository.rglob("*") if path.is_file()) if repository.is_dir() else []
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in local]
    label = re.sub(r"[^\w.]+", "-", name.removeprefix(_PREFIX))[-60:]
    try:
        return str(files.cached(cache_dir, f"hub-{label}-{files.digest([name, options, stamps])}", fill))
    except UserError:
        raise
    except Exception as error:  # `datasets` lets the errors of its readers and of the network through
        problem = f"{type(error).__name__}: {str(error).strip()[:500]}"
        form = "A data set is written hf:org/name:subset:split"
        raise UserError(f"{name}: `datasets` cannot load it ({problem}). {form}") from error


def _load(name: str, streaming: bool) -> Any:
    datasets = library("datasets", "datasets", f"{name}: a data set by name")
    repository, subset, split = _parts(name)
    return datasets.load_dataset(
        os.path.expanduser(repository), subset or None, split=split or None, streaming=streaming
    )


def _choose_splits(name: str, present: list[str], use: str) -> dict[str, str]:
    """For each file to write, the split that fills it."""
    wanted = {"train": ["train"], "validation": ["validation", "test"], "test": ["test", "validation"]}[use]
    found = [split for split in wanted if split in present] or (present if len(present) == 1 else [])
    if not found:
        repository, subset, _ = _parts(name)
        raise UserError(f"{name} has the splits {present}. Name one, as in hf:{repository}:{subset}:{present[0]}")
    chosen = {use: found[0]}
    if use == "train" and "validation" in present and len(present) > 1:
        chosen["validation"] = "validation"
    if len(present) > 1:
        notice(f"{name} has the splits {', '.join(present)}, of which {found[0]} is read")
    return chosen


def _documents(name: str, stream: Any, text_field: str, tokens: int | None) -> Iterator[str]:
    limit, size = tokens and tokens * _BYTES_PER_TOKEN, 0
    with progress("downloading", limit, unit="B", unit_scale=True) as bar:
        for row in stream:
            values = {key.lower(): value for key, value in row.items()}
            document = values.get(text_field.lower(), 0)
            if not isinstance(document, str | None):
                raise UserError(f"{name} has no text in '{text_field}'. Set --text_field to one of {list(row)}")
            yield document or ""
            added = len((document or "").encode())
            bar.update(added)
            size += added
            if limit and size >= limit:
                return


def _write_text(documents: Iterator[str], text_field: str, path: Path) -> None:
    import pyarrow.parquet  # it comes with `datasets`

    schema = pyarrow.schema([(text_field, pyarrow.large_string())])
    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        while batch := list(itertools.islice(documents, 1000)):
            writer.write_table(pyarrow.table([batch], schema=schema))


def fetched(cfg: Any) -> Any:
    """The settings, in which each data set that is given by name has become a folder in the cache."""
    values = cfg.values()

    def fetch(name: str, use: str) -> str:
        if not isinstance(cfg, TextSettings):
            return rows(name, use, values.get("cache_dir"))
        tokens = math.ceil(cfg.data_tokens / (1 - cfg.val_fraction)) if cfg.data_tokens else None
        return text(name, use, cfg.text_field, tokens, values.get("cache_dir"))

    for setting, use in (("data", "train" if "out_dir" in values else "test"), ("val_data", "validation")):
        names = as_list(values[setting]) if isinstance(values.get(setting), str | list) else []
        if any(name.startswith(_PREFIX) for name in names):
            names = [fetch(name, use) if name.startswith(_PREFIX) else name for name in names]
            cfg = cfg.updated(**{setting: names})
    return cfg
