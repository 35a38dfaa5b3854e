"""The rows that `data` and `val_data` name: from files, or from a function in a config."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from common import finding
from common.console import UserError
from common.finding import RELEASES, notice_once
from common.settings import BaseSettings, FileSettings
from common.tables import records
from common.tables.records import Row

RowSource = str | list[str] | Callable[[], Iterable[dict]] | None


@dataclass(kw_only=True)
class RowSettings(FileSettings):
    data: RowSource = None  # files, folders or globs of rows; in a config, also a function that returns rows
    val_data: RowSource = None  # validation rows, in place of val_fraction
    val_fraction: float = 0.02  # the fraction of the rows to hold out for validation

    LIMITS: ClassVar[dict] = {"val_fraction": (0, 0.9)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise UserError("no data: give --data=FILE, a folder or a glob, or a recipe from config/")


def rows_for(
    cfg: FileSettings,
    data: RowSource,
    split: finding.Split = "train",
    header_names: Set[str] | None = None,
    fields: Set[str] = frozenset(),
) -> Iterator[Row]:
    """The rows of files, or of a function in a config file. Where the files have splits, only `split` is read."""
    if callable(data):
        yield from (Row(f"{name_of(data)}, row {number}", row) for number, row in enumerate(data(), start=1))
        return
    paths, _, passed, report = files_of(cfg, data, split)
    if tables := [path for path in paths if finding.suffix(path) in finding.TABLES]:
        others = set(paths) - set(tables) - set(map(Path, finding.as_list(data)))
        passed |= {path: "not a table" for path in paths if path in others}
    for text in filter(None, [report, finding.describe_passed(passed)]):
        notice_once(text)
    fields, former = fields | named_fields(cfg), cfg.use_splits in RELEASES
    for path in paths:
        if path not in passed:
            yield from records.read_rows(path, header_names, cfg.encoding, fields, cfg.quotes, former)


def rows_of(data: RowSource) -> Iterator[Row]:
    """As `rows_for`, with the default settings."""
    return rows_for(FileSettings(), data)


def files_of(cfg: FileSettings, data: str | list[str] | None, split: finding.Split) -> finding.Selection:
    """The files that `rows_for` reads. Those of `val_data` are not trained on, unless a resumed run began so."""
    val_data = cfg.values().get("val_data")
    if split != "train" or callable(val_data) or cfg.use_splits in RELEASES:
        val_data = None
    return finding.files_for(cfg, finding.as_list(data), split, finding.as_list(val_data))


def repeatable(cfg: FileSettings, data: RowSource, split: finding.Split) -> Callable[[], Iterator[Row]]:
    """`rows_for`, to be read several times. A function is called only once, since it may shuffle."""
    if not callable(data):
        return lambda: rows_for(cfg, data, split)
    rows = list(rows_for(cfg, data, split))
    return lambda: iter(rows)


def named_fields(cfg: BaseSettings) -> set[str]:
    """The field names that are given in settings such as prompt_field."""
    return {value for name, value in cfg.values().items() if name.endswith("_field") and value}


def validation_of(cfg: RowSettings) -> RowSource:
    """`val_data`, or else the validation rows that come with `data`. None leaves it to val_fraction."""
    if cfg.val_data:
        finding.refuse_val_fraction(cfg)
        return cfg.val_data
    if callable(cfg.data):  # a function may name another, as in common/recipes/arithmetic.py
        if not hasattr(cfg.data, "validation") or cfg.val_fraction == 0 or cfg.use_splits in (False, *RELEASES):
            return None
        cfg.pass_over(cfg.given & {"val_fraction"}, f"{name_of(cfg.data)} comes with validation rows")
        return vars(cfg.data)["validation"]
    paths = files_of(cfg, cfg.data, "train").validation
    return [str(path) for path in paths if finding.suffix(path) in finding.TABLES] or None


def name_of(data: RowSource) -> str:
    return f"{data.__name__}()" if callable(data) else ", ".join(finding.as_list(data))
