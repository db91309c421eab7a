"""The shape of the package: what is public, what imports what, and what is in the wheel."""

import importlib
import importlib.metadata
import inspect
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT

SURFACE = ROOT / "tests" / "public_api.txt"
PUBLIC_MODULES = {
    "horovod_spark_ext": [
        "",
        *(
            f".common.{name}"
            for name in ("backend", "constants", "datamodule", "estimator", "params", "store", "util")
        ),
        ".data_loaders",
        ".data_loaders.pytorch_data_loaders",
        *(f".huggingface{name}" for name in ("", ".estimator")),
        *(f".keras{name}" for name in ("", ".callbacks", ".datamodule", ".estimator")),
        *(f".lightning{name}" for name in ("", ".datamodule", ".estimator", ".legacy")),
        ".task",
        *(f".torch{name}" for name in ("", ".datamodule", ".estimator")),
    ],
    "data_loaders": [
        "",
        ".numpy_data_loaders",
        ".pytorch_data_loaders",
        ".petastorm",
        *(
            f".petastorm.{name}"
            for name in (
                "codecs",
                "errors",
                "etl.dataset_metadata",
                "predicates",
                "pytorch",
                "reader",
                "spark",
                "tf_utils",
                "transform",
                "unischema",
            )
        ),
    ],
}

_NOT_BUILT_BY_USERS = {
    "CachedDataset",
    "Column",
    "Compression",
    "Dataset",
    "Reader",
    "SparkDatasetConverter",
    "TrainContext",
}


def _signature(function):
    if function.__name__ in _NOT_BUILT_BY_USERS:
        return ""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ""
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r" at 0x\w+", "", str(bare))


def _is_ours(obj):
    return (getattr(obj, "__module__", None) or "").partition(".")[0] in PUBLIC_MODULES


def surface():
    """A line for each public name. A class's members stand once, under the first name that it has."""
    described = set()
    for module_name in (package + name for package, names in PUBLIC_MODULES.items() for name in names):
        module = importlib.import_module(module_name)
        own = [
            name
            for name, each in vars(module).items()
            if name.isupper() or getattr(each, "__module__", "") == module_name
        ]
        for name in sorted(getattr(module, "__all__", own)):
            obj = getattr(module, name)
            if name.startswith("_") or inspect.ismodule(obj):
                continue
            is_new = callable(obj) and obj not in described
            yield f"{module_name}.{name}{_signature(obj) if is_new else ''}"
            if is_new:
                described.add(obj)
            if is_new and inspect.isclass(obj):
                for member, function in inspect.getmembers(obj, inspect.isroutine):
                    key = getattr(function, "__func__", function)
                    if not member.startswith("_") and _is_ours(function) and key not in described:
                        described.add(key)
                        yield f"{module_name}.{name}.{member}{_signature(function)}"


def test_both_packages_the_command_setup_and_the_changelog_have_one_version(capsys):
    from horovod_spark_ext.cli.main import main

    [version] = {importlib.import_module(name).__version__ for name in PUBLIC_MODULES}
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"horovod-spark-ext {version}\n"
    built = subprocess.check_output([sys.executable, "setup.py", "--version"], cwd=ROOT, text=True)
    newest = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)[0]
    assert built.split()[-1] == newest == version


def test_the_public_names_and_signatures_are_frozen():
    """Programs rely on every line. After an addition: python -m tests.test_package > tests/public_api.txt"""
    assert list(surface()) == SURFACE.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import horovod_spark_ext, data_loaders; data_loaders.BatchReader", "pyspark pandas torch keras"),
        (
            "from horovod_spark_ext.torch import TorchEstimator",
            "pytorch_lightning lightning torchmetrics keras transformers",
        ),
        (
            "import horovod_spark_ext.lightning.trainer, horovod_spark_ext.torch.training.trainer",
            "pyspark pandas keras tensorflow",
        ),
        pytest.param(
            "import horovod_spark_ext.huggingface.loop",
            "pyspark keras tensorflow",
            marks=pytest.mark.release,
        ),
    ],
)
def test_one_part_does_not_import_another_parts_libraries(code, absent):
    check = f"{code}; import sys; print(*sorted(set(sys.argv[1:]) & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", check, *absent.split()], text=True).split() == []


def test_the_wheel_is_pure_python_typed_and_whole(tmp_path):
    source = tmp_path / "source"
    for package in PUBLIC_MODULES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files
    assert {f"{package}/py.typed" for package in PUBLIC_MODULES} <= files
    # This distribution would overwrite a GPU build, so only the extra that is named for it may bring it.
    [distribution] = importlib.metadata.distributions(path=[str(wheel)])
    asking = [each for each in distribution.requires if each.startswith("tensorflow-cpu")]
    assert {re.search(r'extra == "(.+)"', each)[1] for each in asking} == {"keras-cpu"}


def test_make_says_plainly_when_java_is_missing(tmp_path):
    for target in ("demo", "test"):
        result = subprocess.run(
            ["make", "-C", ROOT, target, f"JAVA_HOME={tmp_path}"], capture_output=True, text=True
        )
        assert result.returncode and "Spark needs Java 17" in result.stderr


if __name__ == "__main__":
    print(*surface(), sep="\n")
