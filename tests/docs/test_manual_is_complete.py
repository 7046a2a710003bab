"""docs/api.md has every public name with its real signature, and no link is broken."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

MODULES = ["jaxcau", "jaxcau.extend", "jaxcau.interop", "jaxcau.nn", "jaxcau.testing"]
CLASSES = ["jaxcau.Layer", "jaxcau.ObjectStack"]


def listed_under(heading):
    """Each name in the first column of a section's tables, with its signature if it has one."""
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    section = text.split(f"\n## `{heading}`\n")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
    return dict(re.findall(r"`(\w+)(\(.*?\))?`", first_cells))


def without_types(signature):
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(parameters))


@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_listed_as_it_is(name):
    module, listed = pkgutil.resolve_name(name), listed_under(name)
    assert set(listed) == {own for own in module.__all__ if f"{name}.{own}" not in MODULES}
    signatures = {own: signature for own, signature in listed.items() if signature}
    assert signatures == {
        own: without_types(inspect.signature(getattr(module, own))) for own in signatures
    }


@pytest.mark.parametrize("name", CLASSES)
def test_the_members_of_a_class_are_listed(name):
    members = dir(pkgutil.resolve_name(name)())
    public = {member for member in members if not member.startswith("_")}
    assert public <= set(listed_under(name)) <= set(members)


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def is_broken(path, anchor):
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose_of(page))
    assert [link for link in links if is_broken(*link)] == []
