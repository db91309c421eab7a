"""Secrets are planted in a store and a backend, and looked for in all that is written and printed."""

import logging
import os
import pickle
import traceback
import uuid
import zipfile
from pathlib import Path

import pytest
from fsspec import register_implementation
from fsspec.utils import infer_storage_options
from hypothesis import given
from hypothesis import strategies as st

from horovod_spark_ext.common.backend import SparkBackend, WorkerError
from horovod_spark_ext.stores.redaction import Redactor
from horovod_spark_ext.stores.store import FilesystemStore
from tests.contract.frameworks import FRAMEWORKS, Keras, Torch, regression_rows
from tests.stores.sequential_fs import TOKEN, SequentialFileSystem

PASSWORD, API_KEY = "pass-in-the-url", "key-in-the-environment"


class GuardedFileSystem(SequentialFileSystem):
    """It needs a password and a token. `copies` gets a link to each file, so a deleted one is kept too."""

    protocol = "guarded"

    def __init__(self, copies, password=None, refuses=None, **kwargs):
        super().__init__(**kwargs)
        assert password == PASSWORD
        self.copies, self.refuses = copies, refuses

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"]

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"password": infer_storage_options(path).get("password")}

    def _open(self, path, mode="rb", **kwargs):
        if self.refuses and path.endswith(self.refuses):
            raise PermissionError(f"403 for guarded://me:{PASSWORD}@server{path}?token={TOKEN}")
        if mode == "wb":
            Path(path).unlink(missing_ok=True)
            Path(path).touch()
            os.link(path, Path(self.copies, f"{uuid.uuid4().hex}-{Path(path).name}"))
        return super()._open(path, mode)


register_implementation("guarded", GuardedFileSystem, clobber=True)


class GuardedStore(FilesystemStore):
    def __init__(self, folder, **options):
        (folder / "copies").mkdir()
        options = {"token": TOKEN, "copies": folder / "copies", **options}
        super().__init__(f"guarded://me:{PASSWORD}@server{folder}/store", storage_options=options)


@pytest.fixture
def df(spark):
    x, y = regression_rows(16)
    return spark.createDataFrame(list(zip(x.tolist(), y.tolist(), strict=True)), "x array<float>, y float")


@pytest.fixture
def leaks(spark, tmp_path, capfd, caplog, recwarn):
    """A function that names each place with a secret in it, and gives all that it searched."""
    for name in ("horovod_spark_ext", "data_loaders"):
        caplog.set_level(logging.DEBUG, name)
    queries = spark._jsparkSession.sharedState().statusStore()
    earlier = queries.executionsList().size()

    def search(*errors):
        spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
        listed = queries.executionsList()
        recent = map(listed.apply, range(min(earlier, listed.size() - 1), listed.size()))
        texts = {
            "screen": capfd.readouterr(),
            "log": caplog.text,
            "warnings": [each.message for each in recwarn],
            "Spark's UI": [
                (each.description(), each.details(), each.physicalPlanDescription(), str(each.errorMessage()))
                for each in recent
            ],
            "errors": [traceback.format_exception(error) for error in errors],
        }
        places = {name: str(text).encode() for name, text in texts.items()}
        for path in filter(Path.is_file, tmp_path.rglob("*")):
            places[str(path)] = str(path).encode() + path.read_bytes()
            if zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    places[str(path)] += b"".join(map(archive.read, archive.namelist()))
        secrets = [each.encode() for each in (PASSWORD, TOKEN, API_KEY)]
        return [(name, each) for name, data in places.items() for each in secrets if each in data], places

    return search


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)
def test_a_fit_and_its_saves_leave_no_secret(framework, df, leaks, tmp_path):
    estimator = framework.estimator(
        store=GuardedStore(tmp_path), validation=0.25, checkpoint_every_n_steps=2, run_id="run", verbose=2
    )
    if framework.name == "lightning":
        from pytorch_lightning.callbacks import ModelCheckpoint

        estimator.setParams(logger=None, callbacks=[ModelCheckpoint(monitor="val_loss")])
    estimator.fit(df).save(tmp_path / "model")
    estimator.setBackend(SparkBackend(1, env={"API_KEY": API_KEY})).save(tmp_path / "estimator")
    print(estimator.explainParams())

    found, places = leaks()
    assert found == []
    for written in ("-job", "run.json", "_manifest.json", "checkpoint", "model/metadata"):
        assert any(written in name for name in places), written


def test_a_keras_estimators_variables_are_never_saved_whatever_their_names(leaks, tmp_path):
    variables = {"DATABASE_URL": f"x://me:{PASSWORD}@host", "MYSQL_PWD": TOKEN, "API_KEY": API_KEY}
    estimator = Keras().estimator(backend_env=variables)
    estimator.save(tmp_path / "estimator")

    assert leaks()[0] == []
    assert not type(estimator).load(tmp_path / "estimator").isSet("backend_env")
    assert estimator.getBackendEnv() == variables


def test_what_a_worker_prints_and_raises_is_shown_without_secrets(df, leaks, tmp_path):
    store = GuardedStore(tmp_path)

    def careless_step(*_):
        settings = store.prefix_path, store.storage_options["token"], os.environ["API_KEY"]
        print("settings:", *settings, os.environ["TOKENIZERS_PARALLELISM"])
        raise ValueError(f"cannot use {settings}")

    backend = SparkBackend(1, env={"API_KEY": API_KEY, "TOKENIZERS_PARALLELISM": "switched-off"}, verbose=2)
    with pytest.raises(WorkerError, match="cannot use") as caught:
        Torch().estimator(store=store, backend=backend, train_minibatch_fn=careless_step).fit(df)

    found, places = leaks(caught.value)
    assert found == []
    [log] = tmp_path.glob("store/**/rank-0.log")
    line = f"settings: guarded://me:***@server{tmp_path}/store *** *** switched-off".encode()
    assert line in log.read_bytes() and line in places["screen"]


@pytest.mark.parametrize("refused", ["run.json", ".parquet"], ids=["on the driver", "in a staging task"])
def test_a_file_systems_error_is_raised_without_the_secrets_that_it_quotes(refused, df, leaks, tmp_path):
    store = GuardedStore(tmp_path, refuses=(refused[-5:],))
    with pytest.raises(Exception, match=r"403 for guarded://me:\*\*\*@server.*token=\*\*\*") as caught:
        Torch().estimator(store=store).fit(df)
    assert leaks(caught.value)[0] == []
    assert refused == ".parquet" or isinstance(caught.value, PermissionError)


def test_an_error_that_builds_its_own_text_is_replaced():
    class Refusal(Exception):
        def __str__(self):
            return f"{TOKEN} has expired"

    with pytest.raises(OSError) as caught, Redactor("", {"token": TOKEN}).cleaning_errors():
        raise Refusal
    assert str(caught.value) == "Refusal: *** has expired"
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("in_url", "quoted"), [("p@ss-word", "p@ss-word"), ("p%2Fss-word", "p/ss-word")])
def test_a_password_with_a_special_character_is_hidden_whole(in_url, quoted):
    assert Redactor(f"sftp://me:{in_url}@server/x", None)(f"{quoted} is wrong") == "*** is wrong"


@given(st.lists(st.text("abc", min_size=4, max_size=8), max_size=4), st.text("abc", max_size=60))
def test_a_message_comes_back_whole_however_its_secrets_overlap(secrets, text):
    redactor, message = Redactor("", {"keys": secrets}), " ".join([text, *secrets]).encode()
    stored = redactor.withhold(message)
    assert not any(secret.encode() in stored for secret in secrets)
    assert pickle.loads(pickle.dumps(redactor)).put_back(stored) == message
