"""Prints parameters.md from the declarations: python docs/make_parameters.py > docs/parameters.md"""

from collections.abc import Collection, Iterator

from horovod_spark_ext import huggingface, keras, lightning, torch
from horovod_spark_ext.spark_ml.declaration import options_of

INTRODUCTION = """# Parameters

`docs/make_parameters.py` writes this page. Each parameter is a keyword of the constructor, a Spark ML
`Param`, and a pair of accessors: `get` and `set` before the stem shown. `None` stands for the default. A
parameter that can do nothing in a fit gives a warning that says why.

K is Keras, L is Lightning and T is plain PyTorch."""


TEXT_MODELS = """Text models

These are new or differ in [`HuggingFaceEstimator`](huggingface.md), E, and in its model, M. Both also have
PyTorch's, but for those that describe a network, its inputs, its loss or its optimizer."""


def table(title: str, classes: dict[str, type], known: Collection[object] = ()) -> Iterator[str]:
    yield f"\n## {title}\n\n| Parameter | In | Default | Stem | Meaning |\n|---|---|---|---|---|"
    rows: dict[tuple[str, str, str, str], list[str]] = {}
    for letter, cls in classes.items():
        for name, option in options_of(cls).items():
            if not name.startswith("_") and not any(option is each for each in known):
                default = "" if option.default in (None, ()) else f"`{option.default!r}`"
                rows.setdefault((name, default, str(option.stem), option.doc), []).append(letter)
    for (name, default, stem, meaning), letters in rows.items():
        owners = "all" if len(letters) == len(classes) else " ".join(letters)
        yield f"| `{name}` | {owners} | {default} | `{stem}` | {meaning} |"


def page() -> str:
    estimators = {"K": keras.KerasEstimator, "L": lightning.LightningEstimator, "T": torch.TorchEstimator}
    models = {"K": keras.KerasModel, "L": lightning.LightningModel, "T": torch.TorchModel}
    texts = {"E": huggingface.HuggingFaceEstimator, "M": huggingface.HuggingFaceModel}
    shared = [each for cls in (torch.TorchEstimator, torch.TorchModel) for each in options_of(cls).values()]
    tables = table("Estimators", estimators), table("Models", models), table(TEXT_MODELS, texts, shared)
    return "\n".join([INTRODUCTION, *(line for each in tables for line in each)])


if __name__ == "__main__":
    print(page())
