"""An MkDocs hook that brings into the site the files that pages link to outside docs/, such as examples.

So one relative link works both in the repository and in the site.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
FOLDER = "repository/"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")
LISTED = {".py": "python", ".txt": "text", ".toml": "toml", ".yml": "yaml", "": "text"}


def site_path(path):
    """Give the place among the site's sources of a file in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return FOLDER + path + (".md" if Path(path).suffix in LISTED else "")


def repository_path(uri):
    """Undo `site_path` for a page of prose."""
    return uri.removeprefix(FOLDER) if uri.startswith(FOLDER) else f"docs/{uri}"


def target(page, link):
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def on_files(files, config):
    pages = [repository_path(each.src_uri) for each in files.documentation_pages()]
    while pages:
        page = pages.pop()
        for link in LINK.findall((ROOT / page).read_text(encoding="utf-8")):
            path = target(page, link)
            source, uri = ROOT / path, site_path(path)
            if path.startswith("docs/") or not source.is_file() or files.get_file_from_path(uri):
                continue
            content = source.read_bytes()
            if source.suffix in LISTED:
                heading = f"---\nsearch:\n  exclude: true\n---\n# {path}\n"
                content = f"{heading}\n````{LISTED[source.suffix]}\n{content.decode()}````\n"
            elif source.suffix == ".md":
                pages.append(path)
            files.append(File.generated(config, uri, content=content))
    return files


def on_page_markdown(markdown, page, **_):
    uri = page.file.src_uri
    source = repository_path(uri)
    if not (ROOT / source).is_file():  # The page lists a file's code.
        return markdown

    def relink(match):
        path = target(source, match[0])
        # Code such as `layers[0](x)` looks like a link. MkDocs reports a real one that leads nowhere.
        if not (ROOT / path).is_file():
            return match[0]
        return posixpath.relpath(site_path(path), posixpath.dirname(uri) or ".")

    return LINK.sub(relink, markdown)
