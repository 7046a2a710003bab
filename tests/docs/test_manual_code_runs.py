"""The code in README.md and in docs/ runs, and prints what the pages say.

The `python` blocks of a page run in order, in one namespace, in an empty folder. Warnings are
errors. The words after the opening fence change how a block is treated:

    ```python title="not run"   is only compiled: for code that needs several hosts, a GPU or a file
    ```text title="output"      is what the `python` block before it prints; `...` matches any text
    ```text title="jaxpr"       is a jaxpr that the block before it prints. JAX's printer changes
                                between versions, so only the primitives and their order must match
"""

import doctest
import re
import sys
import types
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

FENCE = re.compile(r'^( *)```(\w*)(?: title="(.*?)")?\n(.*?)^\1```$', re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    title: str | None
    text: str
    line: int


def blocks_of(markdown):
    for match in FENCE.finditer(markdown):
        indent, language, title, text = match.groups()
        text = re.sub(f"^{indent}", "", text, flags=re.MULTILINE)
        yield Block(language, title, text, markdown.count("\n", 0, match.start()) + 1)


def primitives_in(printed_jaxpr):
    """The word after each ` = `, but for `jit`, which only some versions of JAX inline."""
    return [name for name in re.findall(r" = ([a-z_][\w-]*)", printed_jaxpr) if name != "jit"]


def run_page(markdown, filename, namespace, capsys):
    blocks = list(blocks_of(markdown))
    assert 2 * len(blocks) == len(re.findall("^ *```", markdown, re.MULTILINE)), "A bad fence."
    printed = ""
    for block in blocks:
        where = f"{filename}:{block.line}"
        if block.language == "python":
            assert block.title in (None, "not run"), f"{where} has an unknown title."
            # The blank lines make a traceback give the line of the page.
            code = compile("\n" * block.line + block.text, filename, "exec")
            if block.title is None:
                exec(code, namespace)
            printed = capsys.readouterr().out
        elif block.title == "output":
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            is_same = doctest.OutputChecker().check_output(block.text, printed, flags)
            assert is_same, f"{where} differs from what is printed:\n{printed}"
        elif block.title == "jaxpr":
            shown = primitives_in(block.text)
            is_same = shown and shown == primitives_in(printed)
            assert is_same, f"{where} differs from what is printed:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, capsys, monkeypatch, tmp_path):
    # A real module, so that dataclasses and pickle find the classes that the page defines.
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    run_page(page.read_text(encoding="utf-8"), str(page), vars(module), capsys)


@pytest.mark.parametrize(
    ("markdown", "error", "message"),
    [
        ("```python\nx = 0\n```\n```python\n1 / x\n```\n", ZeroDivisionError, "division"),
        ('```python title="not run"\n1 +\n```\n', SyntaxError, "syntax"),
        ("```python not run\n1\n```\n", AssertionError, "bad fence"),
        ('```python\nprint(1)\n```\n```text title="output"\n2\n```\n', AssertionError, "differs"),
        (
            '```python\nprint("b = sin a")\n```\n```text title="jaxpr"\nb = cos a\n```\n',
            AssertionError,
            "differs",
        ),
    ],
)
def test_a_wrong_page_fails(markdown, error, message, capsys):
    with pytest.raises(error, match=message):
        run_page(markdown, "page.md", {}, capsys)
