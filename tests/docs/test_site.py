"""The manual as a whole: its code, its links and its length, and the site that MkDocs builds of it."""

import ast
import contextlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.manual import blocks, runs

MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
MOST_WORDS = 26_000
FENCE = re.compile(r"^ *```(\w*)\n.*?```", re.MULTILINE | re.DOTALL)


def text(path):
    return path.read_text(encoding="utf-8")


def declared_blocks():
    """Some of these tests need a server or a library that `make test` does without, and so lie elsewhere."""

    def positions(page, language="python", only=None):
        count = len(blocks(f"docs/{page}.md", language))
        return {((ROOT / f"docs/{page}.md").resolve(), language, index) for index in only or range(count)}

    for path in (ROOT / "tests").rglob("test_*.py"):
        for call in re.findall(r"^@(runs\(.+)$", text(path), re.MULTILINE):
            call = ast.parse(call, mode="eval").body
            keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            yield from positions(*map(ast.literal_eval, call.args), **keywords)


def test_every_code_block_has_a_test_that_must_run_it():
    present = set()
    for page in PAGES:
        languages = [each for each in FENCE.findall(text(page)) if each != "text"]
        present |= {(page, each, languages[:at].count(each)) for at, each in enumerate(languages)}
    assert set(declared_blocks()) ^ present == set()


def test_a_test_that_leaves_a_block_out_fails():
    with pytest.raises(AssertionError, match=r"did not run python block 0 of concepts/models\.md"):
        runs("concepts/models")(lambda: None)()


def test_every_link_leads_somewhere_in_the_repository():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", text(page))):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            headings = (
                re.findall(r"^#+ (.*)", FENCE.sub("", text(target)), re.MULTILINE)
                if anchor and target.exists()
                else []
            )
            anchors = [re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def test_every_page_that_the_code_names_exists():
    folders = ("horovod_spark_ext", "data_loaders", "examples", "benchmarks", "tests")
    sources = [ROOT / "pyproject.toml", *(path for each in folders for path in (ROOT / each).rglob("*.py"))]
    named = {(path.name, page) for path in sources for page in re.findall(r"docs/[\w/-]+\.md", text(path))}
    assert [(source, page) for source, page in named if not (ROOT / page).exists()] == []


def test_the_manual_stays_short():
    """The reference is made from the code, so it does not count. Nor do the bars and rules of tables."""
    words = [word for page in MANUAL if page.parent.name != "reference" for word in text(page).split()]
    assert sum(bool(re.search(r"\w", word)) for word in words) <= MOST_WORDS


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", folder], cwd=ROOT, check=True)
    return folder


def resolve(name):
    found = pkgutil.resolve_name(name)
    return getattr(found, "__func__", found)


@pytest.mark.release
def test_every_public_name_has_an_entry_in_the_reference(site):
    html = "".join(map(text, site.glob("reference/*/index.html")))
    headings = set(re.findall(r'<h\d id="((?:horovod_spark_ext|data_loaders)\.[\w.]+)"', html))
    entries = []
    for name in headings:
        with contextlib.suppress(AttributeError):  # An instance's attribute is not on its class.
            entries.append(resolve(name))

    def has_entry(name):
        found, (owner, _, member) = resolve(name), name.rpartition(".")
        if not callable(found):
            return name in headings
        if any(found is each for each in entries) or f"<code>{member}</code>" in accessors:
            return True
        # An override with nothing to add, such as a Keras callback's hook, is described by its base.
        owner = resolve(owner)
        is_override = inspect.isclass(owner) and any(hasattr(base, member) for base in owner.__bases__)
        return is_override and not found.__doc__ and any(owner is each for each in entries)

    accessors = re.findall(r"<code>[gs]et[A-Z]\w*</code>", text(site / "reference/parameters/index.html"))
    names = [line.partition("(")[0] for line in text(ROOT / "tests/public_api.txt").splitlines()]
    assert [name for name in names if not has_entry(name)] == []


@pytest.mark.release
def test_the_site_loads_nothing_from_another_host_and_its_search_has_the_reference(site):
    loaded = r'<(?:script|img|link(?! rel="canonical"))\b[^>]*(?:src|href)="((?:https?:)?//[^"]+)'
    assert [url for page in site.rglob("*.html") for url in re.findall(loaded, text(page))] == []
    indexed = {each["location"] for each in json.loads(text(site / "search/search_index.json"))["docs"]}
    assert {"start/tutorial/", "reference/parameters/#patience"} <= indexed
