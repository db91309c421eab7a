"""An MkDocs hook that fills in what mkdocstrings cannot read: the parameters and the command's options.

A paragraph "Parameters: `a`, `b`." becomes the entries of those parameters, from their declarations.
A paragraph "Options: `horovod-spark-ext list --help`." becomes what that command prints.
"""

import contextlib
import io
import re

from mkdocs.exceptions import PluginError

from horovod_spark_ext import huggingface, keras, lightning, torch
from horovod_spark_ext.cli.main import main
from horovod_spark_ext.huggingface.estimator import _REFUSED
from horovod_spark_ext.spark_ml.declaration import options_of, title_of

PARAMETERS = re.compile(r"^Parameters: (`.+?`)\.$", re.MULTILINE | re.DOTALL)
OPTIONS = re.compile(r"^Options: `horovod-spark-ext (.+)`\.$", re.MULTILINE)
KINDS = {
    "all estimators": [
        torch.TorchEstimator,
        lightning.LightningEstimator,
        keras.KerasEstimator,
        huggingface.HuggingFaceEstimator,
    ],
    "all models": [
        torch.TorchModel,
        lightning.LightningModel,
        keras.KerasModel,
        huggingface.HuggingFaceModel,
    ],
}


def declarations():
    """Map each public parameter to its distinct meanings, and each of those to the classes that have it."""
    refused = {name for names in _REFUSED.values() for name in names}
    found = {}
    for cls in (cls for classes in KINDS.values() for cls in classes):
        for name, option in options_of(cls).items():
            if not name.startswith("_") and not (name in refused and "HuggingFace" in cls.__name__):
                default = "" if option.default in (None, ()) else f", by default `{option.default!r}`"
                facts = f"`{option.annotation}`{default} · `get{option.stem}`, `set{option.stem}`"
                found.setdefault(name, {}).setdefault((facts, option.doc), []).append(cls)
    return found


def owners(classes):
    titles = []
    for kind, members in KINDS.items():
        own = [title_of(cls) for cls in members if cls in classes]
        titles += [kind] if len(own) == len(members) else own
    return ", ".join(titles)


def entry(name, meanings):
    parts = [
        f"{facts} · In {owners(classes)}\n{{ .facts }}\n\n{doc}" for (facts, doc), classes in meanings.items()
    ]
    return "\n\n".join([f"### `{name}` {{ #{name} }}", *parts])


def with_parameters(markdown):
    """Expand the page's lists, and link its table to them. Raises unless they name each parameter once."""
    declared = declarations()
    listed = re.findall(r"\w+", " ".join(PARAMETERS.findall(markdown)))
    if wrong := [name for name in {*listed, *declared} if listed.count(name) != (name in declared)]:
        raise PluginError(
            f"docs/reference/parameters.md must list each parameter once, in the group of its purpose, and "
            f"nothing else. Mend {', '.join(sorted(wrong))}."
        )
    markdown = re.sub(r"^\| `(\w+)`", r"| [`\1`](#\1)", markdown, flags=re.MULTILINE)
    return PARAMETERS.sub(
        lambda match: "\n\n".join(entry(name, declared[name]) for name in re.findall(r"\w+", match[1])),
        markdown,
    )


def usage(match):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main(match[1].split())
    return f"```text\n{printed.getvalue()}```"


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "reference/parameters.md":
        return with_parameters(markdown)
    return OPTIONS.sub(usage, markdown)
