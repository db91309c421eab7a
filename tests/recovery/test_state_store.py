"""A nested state comes back as it was saved, on any workers, and loading it runs no code."""

import collections
import dataclasses
import datetime
import enum
import hashlib
import io
import os
import pathlib
import pickle
import random
import subprocess
import threading
import uuid
import zipfile
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from horovod_spark_ext.collectives.alone import Alone
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.runs import inventory, parts, plain_data, spool, uploads
from horovod_spark_ext.runs.record import Run, SupersededError
from horovod_spark_ext.torch.checkpoints import load_checkpoint, state_store, stored_tensors
from horovod_spark_ext.torch.checkpoints.state_store import StateStore
from tests.recovery import states
from tests.recovery.test_checkpoints import folder_of
from tests.s3_server import s3  # noqa: F401
from tests.stores.sequential_fs import SequentialStore


def begin(store, **settings):
    return dataclasses.replace(Run.begin(store, "run", "torch", "", 0), **settings).next_attempt()


def opened(store, **settings):
    return StateStore(begin(store, **settings), Alone())


@pytest.fixture
def folders(monkeypatch):
    """Every state is a folder, and a small tensor has several chunks in several parts."""
    monkeypatch.setattr(state_store, "_FOLDER_BYTES", 0)
    monkeypatch.setattr(stored_tensors, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(parts, "PART_BYTES", 4000)


@pytest.fixture(params=["file", "folder"])
def either_kind(request):
    if request.param == "folder":
        request.getfixturevalue("folders")


def parts_in(store):
    return sorted(path for path in (folder_of(store) / "recovery").glob("*/*"))


@pytest.mark.parametrize(
    "attempts",
    [
        [(2, True), (1, False)],
        pytest.param([(2, True), (3, True), (1, False)], marks=pytest.mark.release),
        pytest.param([(3, False), (8, True), (2, False)], marks=pytest.mark.release),
    ],
    ids=["2-1", "2-3-1", "3-8-2"],
)
@pytest.mark.release
def test_a_folder_loads_on_any_workers_sharded_or_not_and_its_frozen_base_is_written_once(store, attempts):
    frozen, earlier = None, 0
    for workers, is_sharded in attempts:
        own = LocalBackend(workers).run(states.train_on, (begin(store), is_sharded, 2))
        assert own == [rank if rank < earlier else None for rank in range(workers)]
        now = {path: path.stat().st_mtime_ns for path in folder_of(store).glob("recovery/frozen/*")}
        assert now == (frozen or now)
        frozen, earlier = now, workers
    assert sum(path.stat().st_size for path in frozen) == 4 * (301 * 301 + 2 * 301)
    module = states.network(seed=1)
    optimizer = states.adam(module)
    for _ in range(2 * len(attempts)):
        states.step(module, optimizer)
    saved = torch.load(folder_of(store) / "checkpoint", weights_only=True, mmap=True)
    torch.testing.assert_close(saved["model"], module.state_dict(), rtol=0, atol=1e-6)
    torch.testing.assert_close(saved["optimizer"]["state"], optimizer.state_dict()["state"])
    assert inventory.find_run(store, "run").checkpoints == 3
    assert inventory.delete_run(store, "run") and not folder_of(store).exists()


TENSORS = {
    "wide": torch.arange(3000.0).view(2, 1500),
    "transposed": torch.arange(1200.0).view(30, 40).T,
    "half": torch.arange(900).to(torch.bfloat16),
    "mask": torch.arange(2000) % 3 == 0,
    "complex": torch.arange(300) * (1 + 2j),
    "scalar": torch.tensor(3),
    "empty": torch.zeros(0, 4),
    "sparse": torch.eye(40).to_sparse(),
}


@pytest.mark.parametrize("kind", ["local", "memory", "sequential", "s3", "full disk"])
def test_tensors_of_any_type_go_through_any_store(kind, folders, store, tmp_path, request, monkeypatch):
    if kind == "s3":
        server = request.getfixturevalue("s3")
        store = Store.create(server.folder(), storage_options=server.storage_options)
    elif kind == "full disk":
        monkeypatch.setattr(spool, "_SPARE_DISK_BYTES", 1 << 60)
    elif kind != "local":
        store = (
            SequentialStore(tmp_path) if kind == "sequential" else Store.create(f"memory://{uuid.uuid4()}")
        )
    writer = opened(store, keep=1)
    for _ in range(2):
        writer.save({"model": TENSORS}, ends_epoch=True)
    writer.finish()
    reader = opened(store)
    torch.testing.assert_close(reader.load(reader.resumed["model"]), TENSORS, rtol=0, atol=0)
    plain = io.BytesIO(store.read(f"{store.get_run_path('run')}/checkpoint"))
    assert zipfile.ZipFile(plain).testzip() is None
    plain.seek(0)
    torch.testing.assert_close(torch.load(plain, weights_only=True)["model"], TENSORS, rtol=0, atol=0)
    assert all("-000002/" in part.name for part in begin(store).list_parts())


@pytest.mark.parametrize("damage", ["flipped", "short", "missing", "manifest", "uncommitted"])
def test_a_folder_that_is_not_whole_is_passed_over_and_removed(damage, folders, store, recwarn):
    writer = opened(store)
    for value in (1.0, 2.0):
        writer.save({"w": torch.full((2000,), value)}, ends_epoch=False)
    part, manifest = parts_in(store)[-2], max(folder_of(store).glob("recovery/*.json"))
    data = part.read_bytes()
    {
        "flipped": lambda: part.write_bytes(bytes([data[0] ^ 1]) + data[1:]),
        "short": lambda: part.write_bytes(data[:-1]),
        "missing": part.unlink,
        "manifest": lambda: manifest.write_text("{"),
        "uncommitted": manifest.unlink,
    }[damage]()
    (notes := parts_in(store)[0].parent / "notes.txt").write_text("mine")
    reader = opened(store)
    assert reader.load(reader.resumed["w"]).unique().tolist() == [1.0]
    assert any("is torn" in str(each.message) for each in recwarn) == (damage != "uncommitted")
    assert not part.parent.exists() and notes.exists()


def test_a_part_that_changes_after_the_drivers_check_is_not_loaded(folders, store):
    opened(store).save({"w": torch.ones(2000)}, ends_epoch=False)
    reader = opened(store)
    parts_in(store)[0].write_bytes(bytes(4000))
    with pytest.raises(OSError, match="does not match its checksum"):
        reader.load(reader.resumed["w"])


def test_a_superseded_attempt_writes_no_part(folders, store):
    straggler = opened(store)
    straggler.save({"w": torch.ones(2000)}, ends_epoch=True)
    begin(store)
    before = parts_in(store)
    for write in (partial(straggler.save, {"w": torch.zeros(2000)}, ends_epoch=True), straggler.finish):
        with pytest.raises(SupersededError):
            write()
    assert parts_in(store) == before and not (folder_of(store) / "checkpoint").exists()


def test_a_folder_is_written_while_its_tensors_change(folders, store, monkeypatch):
    gate, write, weights = threading.Event(), parts.write, torch.ones(2000)
    monkeypatch.setattr(parts, "write", lambda *arguments: gate.wait(30) and write(*arguments))
    writer = opened(store)
    with uploads.in_background(only_long=True):
        writer.save({"w": weights}, ends_epoch=False)
        weights += 1
        assert not parts_in(store)
        gate.set()
    reader = opened(store)
    assert reader.load(reader.resumed["w"]).unique().tolist() == [1.0]


def test_a_frozen_weight_that_changes_unseen_is_written_again(store):
    base, other = torch.zeros(50_000), torch.zeros(50_000)
    writer = opened(store, keep=1)
    save = partial(writer.save, {"a": base, "b": other}, ends_epoch=False, frozen={("a",), ("b",)})
    save()
    for value in (1, 2):
        base.numpy()[12_345] = value
        save()
    reader = opened(store)
    torch.testing.assert_close(reader.load(reader.resumed), {"a": base, "b": other}, rtol=0, atol=0)
    assert len(list(folder_of(store).glob("recovery/frozen/*"))) == 2


def test_what_is_kept_outlives_its_checkpoint_and_its_attempt(either_kind, store):
    weights, writer = torch.zeros(2000), opened(store, keep=1)
    writer.save({"w": weights}, ends_epoch=True, keep={"best": ["w"]})
    writer.keep("other", {"w": weights + 7})
    for _ in range(2):
        for _ in range(2):
            weights += 1
            writer.save({"w": weights}, ends_epoch=True)
        writer = opened(store, keep=1)
    found = {name: each["w"].unique().item() for name, each in writer.load(writer.kept).items()}
    assert found == {"best": 0, "other": 7}
    writer.forget("best")
    writer.forget("other")
    writer.save({"w": weights}, ends_epoch=True)
    assert all(part.parent.name.startswith("0003-") for part in parts_in(store))


def test_what_was_kept_in_a_file_goes_on_in_a_folder(store, request):
    writer = opened(store, keep=1)
    writer.save({"w": torch.ones(2000)}, ends_epoch=True, keep={"best": ["w"]})
    request.getfixturevalue("folders")
    writer.save({"w": torch.zeros(2000)}, ends_epoch=True)
    reader = opened(store)
    assert reader.load(reader.kept["best"])["w"].unique().item() == 1


class Stage(enum.Enum):
    WARM = "warm"


@dataclasses.dataclass
class Record:
    stage: Stage
    scores: collections.deque


Pair = collections.namedtuple("Pair", "low high")


def test_ordinary_objects_come_back_and_functions_are_the_programs_own(either_kind, store):
    class Local:
        __slots__ = ("count",)

    local = Local()
    local.count = 3
    values = {
        "record": Record(Stage.WARM, collections.deque([1.5, np.float32(2)], maxlen=2)),
        "containers": [{1, 2}, frozenset("a"), collections.Counter([3, 3]), Pair(1, 2), range(3), b"\xff"],
        "keys": {Stage.WARM: 1, (1, "a"): 2, None: 3, plain_data.TAG: 4},
        "values": (
            1j,
            2**100,
            pathlib.Path("a/b"),
            datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        ),
        "torch": (torch.float16, torch.Size([2]), torch.device("cpu"), torch.nn.ReLU),
        "lists": collections.defaultdict(list, a=[1]),
    }
    arrays = [np.arange(6).reshape(2, 3).T, np.array(["a", None]), np.zeros(0), np.datetime64("2020-01-02")]
    generators = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
    layer, generator = torch.nn.Linear(30, 30), torch.Generator().manual_seed(5)
    state = {"values": values, "arrays": arrays, "generators": generators, "local": local, "layer": layer}
    state |= {"generator": generator, "counts": collections.defaultdict(lambda: 1, a=5), "f": os.getcwd}
    state["frame"] = pd.DataFrame({"loss": [0.5, None], "name": ["a", "b"]}, index=[3, 4])
    opened(store).save(state, ends_epoch=True)

    reader = opened(store)
    loaded = reader.load(reader.resumed, {"counts": collections.defaultdict(lambda: 2)})
    assert repr(loaded["values"]) == repr(values)
    pd.testing.assert_frame_equal(loaded["frame"], state["frame"])
    assert repr(loaded["arrays"]) == repr(arrays)
    assert [each.random() for each in loaded["generators"]] == [each.random() for each in generators]
    assert torch.rand(1, generator=loaded["generator"]) == torch.rand(1, generator=generator)
    assert type(loaded["local"]) is Local and loaded["local"].count == 3
    torch.testing.assert_close(loaded["layer"](torch.ones(30)), layer(torch.ones(30)))
    assert (loaded["counts"]["a"], loaded["counts"]["b"]) == (5, 2)
    with pytest.raises(RuntimeError, match="could not restore getcwd"):
        loaded["f"]()


def saved_and_loaded(store, state, like=None):
    opened(store).save({"state": state}, ends_epoch=True)
    reader = opened(store)
    return reader.load(reader.resumed["state"], like)


def test_an_object_that_a_state_holds_twice_is_still_one(either_kind, store):
    generator = np.random.default_rng(0)
    state = {"own": generator, "pair": Pair(generator, np.random.default_rng(0))}
    for loaded in (saved_and_loaded(store, state), plain_data.loads(plain_data.dumps(state, ("loader",)))):
        draws = [each.random() for each in (loaded["own"], *loaded["pair"])]
        assert draws == np.random.default_rng(0).random(2)[[0, 1, 0]].tolist()


def test_a_layer_in_a_state_can_go_on_training(either_kind, store):
    layers = states.network(seed=0)
    layers[3].bias.requires_grad_(False)
    loaded = saved_and_loaded(store, layers, states.network(seed=1))
    assert loaded[0].weight is loaded[1].weight
    for each in (layers, loaded):
        states.step(each, states.adam(each))
    torch.testing.assert_close(loaded.state_dict(), layers.state_dict(), rtol=0, atol=0)


class Left:
    class Inner:
        pass


class Right:
    class Inner:
        pass


def test_classes_of_one_name_are_told_apart(store):
    kinds = [Left.Inner, Right.Inner, type("Twin", (), {}), type("Twin", (), {})]
    state = [kind() for kind in kinds]
    assert list(map(type, saved_and_loaded(store, state, [None, None, *state[2:]]))) == kinds


def test_a_function_that_has_changed_is_never_the_first_one_again(store):
    state = [partial(np.clip, np.arange(5), 1, a_max=3), np.cos]
    clip, wave = saved_and_loaded(store, state, [partial(np.clip, np.arange(5), 0, a_max=9), np.sin])
    assert clip().tolist() == [1, 1, 2, 3, 3]
    with pytest.raises(RuntimeError, match=r"could not restore cos.*save a name for it"):
        wave(0)


class Tally:
    count = 0

    def next(self):
        self.count += 1
        return self.count


def test_a_bound_method_goes_on_with_its_objects_state(store):
    def methods():
        return [Tally().next, random.Random(1).random, np.random.default_rng(1).random]

    state = methods()
    for method in state:
        method()
    loaded = saved_and_loaded(store, state, methods())
    assert [method() for method in loaded] == [method() for method in state]


def test_an_extra_state_keeps_its_type(either_kind, store):
    class Running(torch.nn.Module):
        mean = torch.tensor(0)

        def get_extra_state(self):
            return self.mean

        def set_extra_state(self, state):
            self.mean = state

    trained, new = Running(), Running()
    trained.mean = torch.tensor(0.5)
    opened(store).save({"model": trained.state_dict()}, ends_epoch=True)
    reader = opened(store)
    reader.load_module(new, reader.resumed["model"])
    assert (new.mean, Running.mean) == (0.5, 0)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_value_that_needs_code_is_refused_by_name_unless_it_is_optional(store, tmp_path):
    state = {"callbacks": {"mine": [MakesFolder(tmp_path / "ran")]}}
    with pytest.raises(TypeError, match=r"'callbacks'\['mine'\]\[0\] holds a .*MakesFolder.*Give it as"):
        opened(store).encode(state, "refuse")
    StateStore(begin(store), Alone(), optional=["callbacks"]).save(state, ends_epoch=True)
    reader = opened(store)
    assert reader.load(reader.resumed, state) == state


def test_a_value_that_needs_code_is_the_programs_own_only_if_that_is_the_same(store, tmp_path):
    looped = Record(Stage.WARM, collections.deque())
    looped.scores.append(looped)
    with pytest.warns(UserWarning, match="only if the program makes the same again"):
        opened(store).save({"a": MakesFolder(tmp_path / "ran"), "b": looped}, ends_epoch=True)
    reader, same = opened(store), {"a": MakesFolder(tmp_path / "ran"), "b": looped}
    assert all(each is same[key] for key, each in reader.load(reader.resumed, same).items())
    lost = reader.load(reader.resumed, {"a": MakesFolder("elsewhere")})
    for use in (lambda: lost["a"].path, lambda: lost["b"][0]):
        with pytest.raises(RuntimeError, match="so the resumed fit does not have it"):
            use()
    assert not (tmp_path / "ran").exists()


def test_without_a_run_large_weights_are_kept_on_the_disk(folders, tmp_path):
    keeper, weights = opened(Store.create(str(tmp_path), save_runs=False)), torch.arange(2000.0)
    keeper.save({"w": weights}, ends_epoch=True, keep={"best": ["w"]})
    weights += 1
    assert not torch.is_tensor(keeper.kept["best"]["w"]) and not list(tmp_path.iterdir())
    torch.testing.assert_close(keeper.load(keeper.kept["best"])["w"], weights - 1)


def test_a_large_single_file_on_a_remote_store_is_mapped(monkeypatch):
    monkeypatch.setattr(state_store, "_MAPPED_BYTES", 0)
    store = Store.create(f"memory://{uuid.uuid4()}")
    opened(store).save(TENSORS, ends_epoch=True)
    torch.testing.assert_close(load_checkpoint(store, "run"), TENSORS, rtol=0, atol=0)
    with pytest.raises(FileNotFoundError, match="no whole checkpoint"):
        load_checkpoint(store, "other")


@pytest.mark.parametrize("form", ["pickle", "old format", "tag"])
def test_code_that_is_planted_in_a_checkpoint_does_not_run(form, store, tmp_path):
    opened(store).save({"w": torch.ones(1)}, ends_epoch=False)
    buffer, mark = io.BytesIO(), tmp_path / "ran"
    if form == "tag":
        fields = [subprocess.__name__, "Popen", False, [["mkdir", str(mark)]], None, [], []]
        torch.save({"w": {plain_data.TAG: "object", "fields": fields}}, buffer)
    else:
        torch.save({"w": MakesFolder(mark)}, buffer, _use_new_zipfile_serialization=form == "pickle")
    name = f"0001-000002-{hashlib.sha256(buffer.getvalue()).hexdigest()}"
    (folder_of(store) / "recovery" / name).write_bytes(buffer.getvalue())
    with pytest.raises(ValueError, match="could run code"):
        reader = opened(store)
        reader.load(reader.resumed)
    with pytest.raises(pickle.UnpicklingError, match="only data"):
        plain_data.loads(pickle.dumps(MakesFolder(mark)))
    assert not mark.exists()
