"""A folder's manifest lists what flatlm wrote there. Only those files are ever replaced or deleted.

Any other file in the way, and one of ours that the user has changed, moves to `replaced-1/` with a notice.

    refuse_inputs([out], {"data": cfg.data})                    # before the work: an output must not be an input

    with new_file(out) as draft:                                # one file, in any folder
        draft.write_text(text)

    with claim(folder, "data") as manifest:                     # a set of files, in a folder that is locked meanwhile
        with manifest.new_files(folder, "meta.json", replaces=manifest.files()) as draft:
            ...                                                 # fill the empty folder `draft`

A kill or a full disk leaves the old files or the new ones.
"""

import glob
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from common import files
from common.console import UserError, notice
from common.files import Json

_BLOCKS, _BLOCK_BYTES = 64, 2**14  # the quick digest of a larger file samples only this much of it


def _quick_digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with files.retry(lambda: path.open("rb")) as file:
        for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def _is_no_folder(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


class Manifest:
    """The files of one `kind` in a folder, such as those of its "run", so that a new run leaves an export alone."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        self.path = folder / f".flatlm-{kind}.json"
        record = files.read_if_ours(self.path)  # without it, every file counts as the user's
        listed: dict[str, str | None] = record.get("files", {})  # no digest: known by its name alone, as a log is
        self._digests = {name: digest for name, digest in listed.items() if (folder / name).exists()}
        self._pending: Json | None = record.get("pending")  # a change that a kill cut short

    def _save(self) -> None:
        files.write_versioned(self.path, {"files": self._digests, "pending": self._pending})
        files.sync(self.folder)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _parents(self, path: Path) -> Sequence[Path]:
        """The folders between the manifest's own and `path`, the innermost first."""
        return path.parents[: len(path.relative_to(self.folder).parts) - 1]

    def owns(self, path: Path) -> bool:
        """Whether the file is listed, is as it was written, and really lies in the folder."""
        if not path.is_relative_to(self.folder) or self._name(path) not in self._digests:
            return False
        if not path.is_file() or path.resolve() != self.folder.resolve() / self._name(path):
            return False
        digest = self._digests[self._name(path)]
        return digest is None or digest == _quick_digest(path) or digest == files.file_digest(path)

    def files(self, under: Path | None = None) -> list[Path]:
        prefix = f"{self._name(under)}/" if under and under != self.folder else ""
        paths = (self.folder / name for name in sorted(self._digests) if name.startswith(prefix))
        return [path for path in paths if self.owns(path)]

    def add(self, digests: Mapping[Path, str | None]) -> None:
        """List files that are written in another way."""
        self._digests |= {self._name(path): digest for path, digest in digests.items()}
        self._save()

    def make_room(self, paths: Iterable[Path]) -> None:
        """Move aside what is not ours and has one of these names, or that of a folder which they need."""
        paths = list(paths)
        parents = {parent for path in paths for parent in self._parents(path)}
        found = {parent for parent in parents if _is_no_folder(parent)}
        found |= {path for path in paths if os.path.lexists(path) and not self.owns(path)}
        move_aside([path for path in sorted(found) if found.isdisjoint(path.parents)], self.folder)

    def reserve(self, paths: Sequence[Path]) -> None:
        """Take these names for files that grow in place, such as logs."""
        self.make_room(paths)
        self.add(dict.fromkeys(paths))

    def remove(self, paths: Iterable[Path]) -> None:
        """Delete those of these files that are ours, and the folders that this leaves empty."""
        if stale := [self._name(path) for path in paths if self.owns(path)]:
            self._commit({"stale": stale, "new": {}})

    @contextmanager
    def new_files(
        self, folder: Path, marker: str, replaces: Sequence[Path] = (), changing: bool = False
    ) -> Iterator[Path]:
        """Yield an empty folder to fill. Its files then move into `folder`, and the files in `replaces` go.

        The file `marker` tells readers that the set is complete, so it is deleted first and moved in last.
        With `changing`, the files stay ours whatever happens to their content.
        """
        beside = folder / marker if folder == self.folder else folder
        self.make_room(parent for parent in self._parents(folder / marker) if _is_no_folder(parent))
        beside.parent.mkdir(parents=True, exist_ok=True)
        draft = files.make_draft(beside)
        try:
            with files.writing(folder):
                yield draft
                files.sync_all(draft)
            written = sorted(filter(Path.is_file, draft.rglob("*")), key=lambda path: path == draft / marker)
            sources = {folder / path.relative_to(draft): path for path in written}
            new = {self._name(target): None if changing else _quick_digest(path) for target, path in sources.items()}
            self.make_room([*sources, *replaces])
            stale = [self._name(path) for path in [folder / marker, *sources, *replaces] if self.owns(path)]
        except BaseException:
            files.drop_draft(draft)
            raise
        self._commit({"stale": stale, "new": new, "draft": self._name(draft), "folder": self._name(folder)})
        files.drop_draft(draft)

    def _commit(self, change: Json) -> None:
        self._pending = change
        self._save()
        self.finish()

    def finish(self) -> None:
        """Apply the pending change. Each step checks whether it is done already, so it can be repeated after a kill."""
        if not (change := self._pending):
            return
        draft, folder = (self.folder / change.get(key, "") for key in ("draft", "folder"))
        sources = {self.folder / name: draft / (self.folder / name).relative_to(folder) for name in change["new"]}
        waiting = {target: source for target, source in sources.items() if source.exists()}
        stale = [self.folder / name for name in change["stale"]]
        for path in stale:
            has_moved_in = path in sources and path not in waiting
            if not has_moved_in and self.owns(path):
                files.retry(path.unlink)
        self.make_room(waiting)
        if waiting and not folder.exists():
            waiting = {folder: draft}  # a new folder appears whole
        for target, source in waiting.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            files.retry(source.replace, target)
        for parent in {target.parent for target in waiting}:
            files.sync(parent)
        for parent in sorted({parent for path in stale for parent in self._parents(path)}, reverse=True):
            with suppress(OSError):  # it stays while it holds files
                files.retry(parent.rmdir)
        for name in change["stale"]:
            self._digests.pop(name, None)
        self._digests |= change["new"]
        self._pending = None
        self._save()


@contextmanager
def claim(folder: Path, kind: str) -> Iterator[Manifest]:
    """Lock a folder, and finish what a kill cut short."""
    path = folder / ".lock"
    if path.is_symlink() or path.is_dir() or (path.exists() and path.stat().st_size):  # locking would empty it
        move_aside([path], folder)
    with files.lock(path, f"another run is writing {folder}. Stop it, or choose another out_dir"):
        manifest = Manifest(folder, kind)
        manifest.finish()
        files.recover(folder.resolve())
        yield manifest


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a path of the same name to write to. The file then takes the place of `path`."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file")
    with files.drafting(path) as folder:
        draft = folder / path.name
        yield draft
        files.sync(draft)
        digest = files.file_digest(draft)
        manifest = Manifest(path.parent, "outputs")
        manifest.make_room([path])
        files.retry(draft.replace, path)
        manifest.add({path: digest})


def move_aside(paths: Sequence[Path], folder: Path) -> None:
    """Move files that lie in `folder` to a new subfolder of it. They keep their names, as a model's files must."""
    if not paths:
        return
    candidates = (folder / f"replaced-{number}" for number in itertools.count(1))
    aside = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    names = [path.relative_to(folder) for path in paths]
    for name in names:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        files.retry((folder / name).rename, aside / name)
    notice(f"moved {files.listing(names)} to {aside}, because flatlm replaces only files that are as it wrote them")


def refuse_inputs(outputs: Iterable[Path], inputs: Mapping[str, object], out_dir: Path | None = None) -> None:
    """Refuse to write or delete a file that the command reads, or would read the next time.

    `inputs` maps a setting to a file, folder or glob, or to a list of them. Any other value is ignored.
    Give `out_dir` for a run or prepared data. The readers skip such a folder, so it may lie within the data.
    """
    written = [Path(os.path.realpath(path.parent), path.name) for path in outputs]
    for setting, value in inputs.items():
        for name in value if isinstance(value, list) else [value]:
            if name and isinstance(name, str | Path):
                _refuse_input(f"{setting}={name}", os.path.expanduser(name), written, out_dir)


def _refuse_input(label: str, name: str, outputs: list[Path], out_dir: Path | None) -> None:
    real = os.path.realpath(name)
    pattern = Path(glob.escape(real) if os.path.exists(name) else real)

    def names(paths: Iterable[Path]) -> bool:
        return any(_matches(pattern.parts, path.parts) for path in paths)

    if out_dir and names([out_dir.resolve(), *out_dir.resolve().parents]):
        is_skipped_already = any(out_dir.glob("*meta.json")) or any(out_dir.glob(".flatlm-*.json"))
        if out_dir.resolve() == Path(real) or (any(out_dir.glob("[!.]*")) and not is_skipped_already):
            problem = f"out_dir={out_dir} holds the text of {label}, which would be skipped from then on"
            raise UserError(f"{problem}. Choose another out_dir")
        return
    found = [Path(match) for match in glob.glob(str(pattern), recursive=True)]
    links = [path for match in found for path in match.glob("*") if path.is_symlink()]
    read = {Path(os.path.abspath(name)), *(Path(os.path.realpath(path)) for path in found + links)}
    for output in outputs:
        if not read.isdisjoint([output, *output.parents]) or names([output, *output.parents]):
            raise UserError(
                f"{label} would take in {output}, which this command writes or deletes. "
                "Copy the input elsewhere, or choose another place for the output"
            )


def _matches(pattern: tuple[str, ...], parts: tuple[str, ...]) -> bool:
    """Whether a glob stands for a path, which need not exist yet."""
    if pattern[:1] == ("**",):
        visible = next((i for i, part in enumerate(parts) if part.startswith(".")), len(parts))
        return any(_matches(pattern[1:], parts[skipped:]) for skipped in range(visible + 1))
    if not pattern or not parts:
        return pattern == parts
    hidden = parts[0].startswith(".") and not pattern[0].startswith(".")  # as in a shell, * leaves these out
    same = parts[0] == pattern[0] or (fnmatch(parts[0], pattern[0]) and not hidden)
    return same and _matches(pattern[1:], parts[1:])
