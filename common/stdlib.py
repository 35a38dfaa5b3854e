"""Text that every user has: the source of their own Python's standard library, and its docstrings."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Tests hold broken files on purpose, and generated tables are not how people write Python.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data"}


def source_files() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [path for path in root.iterdir() if path.name not in _LEFT_OUT]
    paths = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top])]
    wanted = (path for path in paths if path.suffix == ".py" and not _LEFT_OUT & set(path.relative_to(root).parts))
    return sorted(str(path) for path in wanted if path.stat().st_size > 200 and "_sysconfigdata" not in path.name)


def docstring_chats() -> Iterator[dict[str, str]]:
    """A question about each public function and class, answered by the first paragraph of its docstring."""
    root = Path(sysconfig.get_path("stdlib"))
    questions = ("What does {} do?", "What is {}?", "Explain {}.", "Tell me about {}.")
    for path in map(Path, source_files()):
        module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        for name, node in _definitions(ast.parse(path.read_bytes()), module):
            answer = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
            if 20 <= len(answer) <= 200 and answer.isprintable():
                yield {"question": questions[len(answer) % len(questions)].format(name), "answer": answer}


def _definitions(parent: Any, prefix: str) -> Iterator[tuple[str, ast.FunctionDef | ast.ClassDef]]:
    for node in parent.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            yield f"{prefix}.{node.name}", node
            if isinstance(node, ast.ClassDef):
                yield from _definitions(node, f"{prefix}.{node.name}")


def docstring_pairs() -> Iterator[dict[str, str]]:
    """The same questions, preferring the answer as it is to one that gets stuck on a word, as small models do."""
    for row in docstring_chats():
        words = row["answer"].split()
        kept = words[: 1 + len(words) // 2]
        yield {"prompt": row["question"], "chosen": row["answer"], "rejected": " ".join(kept + kept[-2:] * 3)}
