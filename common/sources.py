"""From what `data` names (raw text, prepared folders, other tools' token files) to token files and one tokenizer."""

import glob
import hashlib
import pickletools
import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import corpus, files, finding, upgrade, vocabulary
from common.console import UserError, notice
from common.corpus import RawText
from common.finding import TABLES, TOKENS, Split, as_list, suffix
from common.settings import SourceSettings
from common.tokenizer import Tokenizer


class Span(NamedTuple):
    """A run of tokens in a file."""

    path: Path
    dtype: np.dtype
    start: int
    stop: int

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    def map(self) -> np.ndarray:
        """Map it anew for every batch: the pages of a map that is kept would pile up as resident memory."""
        return np.asarray(np.memmap(self.path, dtype=self.dtype, mode="r"))[self.start : self.stop]


@dataclass
class Source:
    name: str
    weight: float = 1.0
    train: list[Span] = field(default_factory=list)
    val: list[Span] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # they change when the tokens do
    # Where the tokens come from: raw text, .bin files, and folders of those.
    text: RawText | None = None
    val_text: RawText | None = None
    token_paths: list[Path] = field(default_factory=list)
    val_paths: list[Path] = field(default_factory=list)


def open_sources(
    cfg: SourceSettings, tokenizer: Tokenizer | None = None, split: Split = "train"
) -> tuple[list[Source], Tokenizer]:
    """Open the data as token files. If the model exists already, pass its `tokenizer`, which the data must match.

    If a folder of raw text has splits, `split` is the one that fills `Source.train`.
    """
    data, val_data = as_list(cfg.data), as_list(cfg.val_data)
    if val_data:
        finding.refuse_val_fraction(cfg)
    if cfg.data_weights is None:
        name = data[0] if len(data) == 1 else f"{len(data)} inputs"
        sources = [_find(name, 1.0, data, val_data, cfg, split)]
    elif len(cfg.data_weights) != len(set(data)) or len(set(data)) < len(data) or not all(cfg.data_weights):
        raise UserError(f"data_weights={cfg.data_weights} needs one positive weight for each entry of data={data}")
    elif len(val_data) not in (0, len(data)):
        raise UserError(f"with data_weights, val_data needs one entry for each of the {len(data)} in data")
    else:
        weights = cfg.data_weights
        sources = [_find(name, weights[i], [name], val_data[i : i + 1], cfg, split) for i, name in enumerate(data)]
    if not upgrade.record_of(cfg.values()):  # a run goes on with the tokens that it began with
        _check_new_run(sources)
    tokenizer = _choose_tokenizer(sources, cfg, tokenizer)
    return [_fill(source, tokenizer, cfg) for source in sources], tokenizer


def _find(name: str, weight: float, data: list[str], val_data: list[str], cfg: SourceSettings, split: Split) -> Source:
    (raw, paths), (val_raw, val_paths) = sort_names(data), sort_names(val_data)
    fraction = 0.0 if val_data else cfg.val_fraction
    if paths and cfg.data_tokens:
        raise UserError(f"data_tokens limits raw text, and {paths[0]} holds tokens. Set the run's length instead")
    if split == "train" and len(raw + paths) > 1 and cfg.split(split) and not cfg.is_former:
        parts = finding.splits_of([path for path in paths if path.is_file()], listed=True)
        for part in parts.keys() - {"train"}:
            paths = [path for path in paths if path not in parts[part]]
            notice(f"not training on the {part} split: {', '.join(map(str, parts[part]))}")
        if not raw + paths:
            raise UserError(f"{name} are validation or test files. Give --use_splits=False to train on them")
        if not val_data:
            val_paths = [path for path in parts.get("validation", []) if path.stat().st_size]
    source = Source(name, weight, token_paths=paths, val_paths=val_paths)
    if raw:
        source.text = RawText(cfg.updated(data=raw, val_data=val_raw, val_fraction=fraction), split)
    elif val_raw:
        source.val_text = RawText(cfg.updated(data=val_raw, val_data=None, val_fraction=0.0), "validation")
    return source


def _check_new_run(sources: list[Source]) -> None:
    """Refuse a stale prepared folder, and validation text that another source or a prepared folder trains on."""
    trained = {path.resolve(): source.name for source in sources if source.text for path in source.text.files}
    for folder in (path for source in sources for path in source.token_paths if path.is_dir()):
        if meta := _meta(folder):
            if changed := corpus.changed_files(meta):
                advice = f"Run prepare_data.py again, or name {folder / '*.bin'} to use the tokens as they are"
                raise UserError(f"{folder} is stale: {changed[0]} changed after it was prepared. {advice}")
            trained |= {path.resolve(): str(folder) for path in corpus.raw_files(meta)[0]}
    for source in sources:
        for path in (source.text.val_files if source.text else []) + (source.val_text.files if source.val_text else []):
            if name := trained.get(path.resolve()):
                raise UserError(f"{path} cannot validate, since it is part of the training text of {name}")


def are_ids(cfg: SourceSettings, split: Split = "train") -> bool:
    """Whether `data` is tables with rows of input_ids. For plain text, this loads no reader of tables."""
    raw, tokens = sort_names(as_list(cfg.data))
    tables = [path for path in finding.files_for(cfg, raw, split).files if finding.is_table(path)]
    if tokens or not tables:
        return False
    from common.tables import id_rows

    return id_rows.begin_with_ids(cfg, tables[0])


def sort_names(names: list[str]) -> tuple[list[str], list[Path]]:
    """Names of raw text, and paths of tokens."""
    raw, paths = [], []
    for name in names:
        matches = [Path(name)] if Path(name).exists() else sorted(map(Path, glob.glob(name, recursive=True)))
        if matches and all(path.suffix in TOKENS or shards(path, "train") for path in matches):
            paths += matches
        else:
            raw.append(name)
    return raw, paths


def shards(folder: Path, split: str) -> list[Path]:
    if not folder.is_dir():
        return []
    paths = sorted(folder.iterdir())
    if not any(folder.glob("train*.bin")) and any(suffix(path) in (".txt", *TABLES - {".json"}) for path in paths):
        return sorted(folder.glob(f"{split}*.bin"))  # beside text, train_labels.npy is no shard
    named = re.compile(rf"^{split}|[_-]{split}([_.-]|\d)")  # as in train.bin, or fineweb_val_000000.bin
    found = [path for path in paths if path.suffix in TOKENS and named.search(path.name)]
    return [path for path in found if path.name.startswith(split) and path.suffix == ".bin"] or found


def _meta(path: Path) -> dict | None:
    """What prepare_data.py recorded about a folder, or about a token file in it."""
    folder = path if path.is_dir() else path.parent
    ours = (path.is_dir() or path.stem in corpus.SPLITS) and (folder / "meta.json").exists()
    if ours and "flatlm_format" in files.read_json(folder / "meta.json"):
        return files.read_versioned(folder / "meta.json") | {"folder": folder}
    return None


def _choose_tokenizer(sources: list[Source], cfg: SourceSettings, given: Tokenizer | None) -> Tokenizer:
    metas = {path: _meta(path) for source in sources for path in source.token_paths + source.val_paths}
    known = [given] if given else []
    foreign = [path for path, meta in metas.items() if meta is None]
    has_text = any(source.text or source.val_text for source in sources)
    if cfg.tokenizer == "none" and metas and not has_text and (given or foreign):
        return given or vocabulary.of_ids(cfg.vocab_size)
    if has_text and given and given.kind == "none":
        raise UserError(f"{given.name} has no tokenizer, so it reads only token files and rows of input_ids")
    if cfg.tokenizer and cfg.tokenizer not in (*vocabulary.TRAINED, "none"):
        known.append(vocabulary.existing(cfg.tokenizer))
    known += _alphabets(foreign, needed=not known)
    if foreign and not known:
        advice = "Name its tokenizer, as in --tokenizer=gpt2, or train on the ids with --tokenizer=none --vocab_size=N"
        raise UserError(f"{foreign[0]} does not say how it was tokenized. {advice}")
    known += [Tokenizer.load(str(meta["folder"])) for meta in metas.values() if meta]
    for other in known[1:]:
        if other.fingerprint != known[0].fingerprint:
            raise UserError(f"the tokenizers of {known[0]} and {other} differ. Use raw text, or prepare it with one")
    if known and cfg.tokenizer in vocabulary.TRAINED and cfg.tokenizer != known[0].kind:
        raise UserError(f"tokenizer={cfg.tokenizer}, but {known[0]} brings its own. Set --tokenizer=None")
    if known:
        return known[0]
    texts = [source.text for source in sources if source.text]
    return vocabulary.make_once(cfg, vocabulary.sample(texts, cfg), [text.key for text in texts], cfg.cache_dir)


def _alphabets(paths: list[Path], needed: bool) -> list[Tokenizer]:
    """A tokenizer for each folder among the paths that holds nanoGPT's character-level data."""
    found = []
    for folder in dict.fromkeys(path if path.is_dir() else path.parent for path in paths):
        with nullcontext() if needed else suppress(UserError):  # a meta.pkl may also hold something else
            if alphabet := _nanogpt_alphabet(folder):
                found.append(vocabulary.from_characters([alphabet]))
                found[-1].name = f"the characters of {folder / 'meta.pkl'}"
    return found


def _fill(source: Source, tokenizer: Tokenizer, cfg: SourceSettings) -> Source:
    has_val_data = bool(cfg.val_data or source.val_paths)
    taken: set[Path] = set()  # a file that is named twice counts once, and one that validates is not trained on

    def take(path: Path, split: str) -> list[Span]:
        spans = []
        for file in shards(path, split) if path.is_dir() else [path]:
            if file.resolve() not in taken:
                taken.add(file.resolve())
                spans.append(_span(file, tokenizer))
                meta = _meta(file)
                source.keys.append(file.stem + meta["key"] if meta else _sample_digest(spans[-1]))
        return [span for span in spans if span.tokens]

    def prepared(text: RawText) -> Path:
        fill = partial(corpus.write_tokens, text, tokenizer)
        folder = files.cached(cfg.cache_dir, f"tokens-{corpus.tokens_key(text, tokenizer)}", fill)
        if left_out := corpus.describe_left_out(files.read_json(folder / "meta.json"), text.passed):
            notice(left_out)
        return folder

    if source.text:
        folder = prepared(source.text)
        source.train += take(folder, "train")
        source.val += take(folder, "val")
    if source.val_text:
        source.val += take(prepared(source.val_text), "train")
    for path in source.val_paths:
        source.val += take(path, "val")
        if not source.val:
            raise UserError(f"val_data={path} holds no validation tokens. Name a .bin file that does")
    for path in source.token_paths:
        train = take(path, "train")
        if not has_val_data and shards(path, "val"):
            source.val += take(path, "val")
        elif not has_val_data and train and cfg.val_fraction:
            cut = train[-1].start + int(train[-1].tokens * (1 - cfg.val_fraction))
            source.val.append(train[-1]._replace(start=cut))
            train[-1] = train[-1]._replace(stop=cut)
        source.train += train
    return source


def _span(path: Path, tokenizer: Tokenizer) -> Span:
    size, dtype, meta = path.stat().st_size, tokenizer.dtype, _meta(path)
    described = None if meta else _with_header(path)
    is_bare = not (meta or described)
    if meta and size != meta[path.stem]["tokens"] * dtype.itemsize:
        raise UserError(f"{path} has {size:,} bytes, not what meta.json records. Copy or prepare it again")
    if is_bare and (not size or size % dtype.itemsize):
        raise UserError(f"{path} is empty or not a file of {dtype.name} tokens: it has {size:,} bytes")
    span = described or Span(path, dtype, 0, size // dtype.itemsize)
    if span.tokens:
        head = span.map()[: 2**16]
        check_ids(head, path, tokenizer)
        if is_bare and tokenizer.kind != "none" and len(head) >= 64 and not head[1::2].any():
            raise UserError(f"{path}: every second id is 0, so its ids are wider than {dtype.name}. Convert them")
    return span


def check_ids(ids: np.ndarray, path: Path, tokenizer: Tokenizer) -> None:
    for id in (ids.max(), ids.min()):
        if not 0 <= id < tokenizer.size:
            advice = "Set --vocab_size" if tokenizer.kind == "none" else f"It was not made with {tokenizer}"
            raise UserError(f"{path} holds the id {id}, outside 0 to {tokenizer.size - 1}. {advice}")


def _sample_digest(span: Span) -> str:
    """Another tool's file may hold terabytes, so only its size and 256 spread blocks are hashed."""
    digest = hashlib.sha256(str(span.stop).encode())
    for start in range(0, span.stop, max(2**14, span.stop // 256)):
        digest.update(span.map()[start : start + 2**14].data)
    return digest.hexdigest()[:16]


_HEADER_BYTES = 1024  # 256 int32: a magic number, a version, and the number of tokens
_MAGIC = {20240520: "<u2", 20240801: "<u4"}  # for GPT-2's vocabulary, and for Llama 3's


def _with_header(path: Path) -> Span | None:
    """The ids of a file whose header says where they are."""
    if path.suffix == ".npy":
        return _npy(path)
    words = np.fromfile(path, dtype="<i4", count=3)
    if len(words) < 3 or int(words[0]) not in _MAGIC:
        return None
    dtype, count = np.dtype(_MAGIC[int(words[0])]), int(words[2])
    if path.stat().st_size != _HEADER_BYTES + count * dtype.itemsize:
        raise UserError(f"{path} does not hold the {count:,} tokens that its header names. Download it again")
    start = _HEADER_BYTES // dtype.itemsize
    return Span(path, dtype, start, start + count)


def _npy(path: Path) -> Span:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is not a whole .npy file of numbers: {error}") from error
    if array.ndim != 1 or array.dtype.kind not in "iu":
        found = f"{array.dtype} in the shape {list(array.shape)}"
        raise UserError(f"{path} holds {found}, not one run of token ids. Give separate sequences as rows of input_ids")
    start = array.offset // array.itemsize
    return Span(path, array.dtype, start, start + len(array))


def _nanogpt_alphabet(folder: Path) -> str | None:
    """The characters of the meta.pkl beside nanoGPT's token files.

    Loading a pickle can run any code. This only lists the texts that stand in the file.
    """
    meta = folder / "meta.pkl"
    if not meta.exists():
        return None
    try:
        texts = [argument for _, argument, _ in pickletools.genops(meta.read_bytes()) if isinstance(argument, str)]
    except ValueError as error:
        raise UserError(f"{meta} is damaged: {error}") from error
    alphabet = list(dict.fromkeys(text for text in texts if text not in ("vocab_size", "itos", "stoi")))
    if not alphabet or alphabet != sorted(alphabet) or max(map(len, alphabet)) > 1:
        problem = f"{meta} does not list characters in order, as nanoGPT's does"
        raise UserError(f"{problem}. Name the tokenizer, or train on the ids with --tokenizer=none --vocab_size=N")
    return "".join(alphabet)
