"""The installed command.

    flatlm SCRIPT [config files...] [--name=value ...]    run a script from anywhere
    flatlm init DIR                                       copy the scripts and recipes out, for editing

On several processes: torchrun --nproc_per_node 2 -m flatlm pretrain config/small.py
"""

import runpy
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# What `flatlm init` copies. pyproject.toml puts the same files into the wheel.
COPIED = ["*.py", "common/**/*.py", "config/*.py", "examples/*", "bench/*.py", "docs/*", "*.md"]
COPIED += ["run.sh", "pyproject.toml", "LICENSE", ".gitignore"]  # run.sh installs the copy


def scripts() -> list[str]:
    return sorted(path.stem for path in ROOT.glob("[!_]*.py") if b'__name__ == "__main__"' in path.read_bytes())


def init(target: Path) -> None:
    sources = [path for pattern in COPIED for path in ROOT.glob(pattern) if path.is_file()]
    copies = {source: target / source.relative_to(ROOT) for source in sources}
    if taken := [copy for copy in copies.values() if copy.exists() or copy.is_symlink()]:
        raise FileExistsError(f"{taken[0]} exists already. Choose another folder")
    for source, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    print(f"copied the scripts to {target}. There, try: python pretrain.py config/small.py")


def refuse_in_edited_copy(script: str) -> None:
    """Inside a copy of the scripts, the user means that copy. This command would ignore their edits."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if not all((folder / name).is_file() for name in ("model.py", "common/settings.py", "common/console.py")):
            continue
        for path in [*ROOT.glob("[!_]*.py"), *ROOT.glob("common/**/*.py")]:
            copy = folder / path.relative_to(ROOT)
            if copy.is_file() and copy.read_bytes() != path.read_bytes():
                sys.exit(
                    f"error: {copy} differs from the installed flatlm, and this command would ignore it. "
                    f"Run the folder's own script: python {folder / script}.py"
                )


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    name = name.removesuffix(".py").replace("-", "_")
    if name in ("__help", "_h"):
        print(f"{__doc__}\nScripts, each with its own --help: {', '.join(scripts())}")
    elif name == "init":
        if len(arguments) != 1 or arguments[0].startswith("-"):
            sys.exit("usage: flatlm init DIR")
        try:
            init(Path(arguments[0]).expanduser())
        except OSError as error:
            sys.exit(f"error: {error}")
    elif name in scripts():
        refuse_in_edited_copy(name)
        sys.path.insert(0, str(ROOT))  # the scripts import `model` and `common` as they do in a checkout
        sys.argv = [name, *arguments]
        runpy.run_path(str(ROOT / f"{name}.py"), run_name="__main__")
    else:
        sys.exit(f"error: no script '{name}'. Choose one of: {', '.join(scripts())}, init")


if __name__ == "__main__":
    main()
