import io
import pickle
import pickletools
import random
import sys
import types
from collections import OrderedDict, namedtuple
from decimal import Decimal

import numpy as np
import pytest
from pyspark.sql import types as T

from data_loaders.petastorm.codecs import (
    CompressedImageCodec,
    CompressedNdarrayCodec,
    NdarrayCodec,
    ScalarCodec,
)
from data_loaders.petastorm.errors import PetastormMetadataError
from data_loaders.petastorm.unischema import Unischema, UnischemaField
from data_loaders.petastorm_format.stored_schema import UNISCHEMA_KEY, dump_unischema, load_unischema
from tests.petastorm_api.fuzzing import damaged_copies

SCHEMA = Unischema(
    "Photos",
    [
        UnischemaField("id", np.int64, (), ScalarCodec(T.LongType())),
        UnischemaField("price", Decimal, (), ScalarCodec(T.DecimalType(10, 2)), True),
        UnischemaField("légende", np.str_, (), ScalarCodec(T.StringType())),
        UnischemaField("photo", np.uint8, (None, 4, 3), CompressedImageCodec("jpeg", 95)),
        UnischemaField("mask", np.bool_, (2,), CompressedNdarrayCodec()),
        UnischemaField("fields", np.float32, (3,), NdarrayCodec()),
        UnischemaField("plain", np.float64, ()),
    ],
)


def load(data):
    return load_unischema({UNISCHEMA_KEY: data})


@pytest.fixture
def foreign(monkeypatch):
    """Bare classes under Petastorm's names, for Python's own pickle to write and read."""
    classes = types.SimpleNamespace()
    monkeypatch.setitem(sys.modules, "petastorm", types.ModuleType("petastorm"))
    codecs = ["ScalarCodec", "NdarrayCodec", "CompressedNdarrayCodec", "CompressedImageCodec"]
    for module_name, names in {"unischema": ["Unischema", "UnischemaField"], "codecs": codecs}.items():
        module = types.ModuleType(f"petastorm.{module_name}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        for name in names:
            is_field = name == "UnischemaField"
            kind = (
                namedtuple(name, "name numpy_dtype shape codec nullable") if is_field else type(name, (), {})
            )
            kind.__module__ = module.__name__
            setattr(module, name, kind)
            setattr(classes, name, kind)
    return classes


def foreign_pickle(foreign, protocol, **changes):
    def make(kind, **state):
        instance = kind()
        vars(instance).update(state)
        return instance

    image = make(foreign.CompressedImageCodec, _image_codec=".jpeg", _quality=70)
    price = make(foreign.ScalarCodec, _spark_type=T.DecimalType(10, 2))
    text = make(foreign.ScalarCodec, _spark_type=T.StringType())
    fields = [
        foreign.UnischemaField("image", np.uint8, (None, 300, 3), image, False)._replace(**changes),
        foreign.UnischemaField("price", Decimal, (), price, True),
        foreign.UnischemaField("text", np.str_, (), text, False),
        foreign.UnischemaField("x", np.dtype("float32"), [2], make(foreign.NdarrayCodec), False),
        foreign.UnischemaField("flag", np.bool_, (), None, False),
    ]
    by_name = OrderedDict((field.name, field) for field in fields)
    return pickle.dumps(make(foreign.Unischema, _name="S", _fields=by_name, **by_name), protocol)


@pytest.mark.parametrize("protocol", range(6))
def test_a_schema_that_python_pickled_is_read_at_every_protocol(foreign, protocol):
    schema = load(foreign_pickle(foreign, protocol))
    assert [(*field[:3], repr(field.codec), field.nullable) for field in schema.fields.values()] == [
        ("image", np.uint8, (None, 300, 3), "CompressedImageCodec('jpeg', 70)", False),
        ("price", Decimal, (), "ScalarCodec(DecimalType(10, 2))", True),
        ("text", np.str_, (), "ScalarCodec(StringType())", False),
        ("x", np.float32, (2,), "NdarrayCodec()", False),
        ("flag", np.bool_, (), "None", False),
    ]


@pytest.mark.parametrize("package", [b"av.ml.dataset_toolkit", b"av.experimental.deepdrive.dataset_toolkit"])
def test_petastorms_former_package_names_are_understood(foreign, package):
    data = foreign_pickle(foreign, 0)
    assert repr(load(data.replace(b"petastorm", package))) == repr(load(data))


def test_what_we_write_unpickles_into_petastorms_own_classes(foreign):
    data = dump_unischema(SCHEMA)
    schema = pickle.loads(data)
    assert (type(schema), schema._name) == (foreign.Unischema, "Photos")
    assert [(*f[:3], f.nullable) for f in schema._fields.values()] == [
        (*f[:3], f.nullable) for f in SCHEMA.fields.values()
    ]
    assert schema.price.codec._spark_type == T.DecimalType(10, 2)
    assert vars(schema.photo.codec) == {"_image_codec": ".jpeg", "_quality": 95}
    assert b"data_loaders" not in data


def test_a_schema_survives_storing_and_travelling_to_a_worker():
    assert repr(load(dump_unischema(SCHEMA))) == repr(pickle.loads(pickle.dumps(SCHEMA))) == repr(SCHEMA)


@pytest.mark.release
def test_ten_thousand_fields_are_within_the_limits():
    fields = [UnischemaField(f"c{n}", np.int32, (), ScalarCodec(T.IntegerType())) for n in range(10_000)]
    data = dump_unischema(Unischema("Wide", fields))
    assert list(load(data).fields.values()) == fields


def test_a_custom_codec_is_refused_before_it_is_stored():
    class Mine(NdarrayCodec):
        pass

    with pytest.raises(ValueError, match=r"'x'.*Mine"):
        dump_unischema(Unischema("S", [UnischemaField("x", np.int8, (1,), Mine())]))


def test_no_schema_is_none_and_a_newer_version_is_refused():
    assert load_unischema({b"other": b""}) is None
    with pytest.raises(PetastormMetadataError, match="v2"):
        load_unischema({b"dataset-toolkit.unischema.v2": b""})


def test_a_pickle_that_would_run_code_is_refused_and_runs_nothing(foreign, tmp_path):
    class Payload:
        def __reduce__(self):
            return io.open, (str(tmp_path / "ran"), "w")

    with pytest.raises(PetastormMetadataError, match="allow-list"):
        load(foreign_pickle(foreign, 4, codec=Payload()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name", ["builtins eval", "numpy load", "pyspark.sql.types os", "petastorm.codecs NdarrayCodec.decode"]
)
def test_the_allow_list_is_by_name_not_by_package(name):
    with pytest.raises(PetastormMetadataError, match="allow-list"):
        load(b"c" + name.replace(" ", "\n").encode() + b"\n.")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(b"N" * (8 * 2**20 + 1), "bytes, and the limit", id="size"),
        pytest.param(b"N" * 1_000_001, "instructions", id="instructions"),
        pytest.param(b"(" * 100, "nested", id="marks"),
        pytest.param(b")" + b"\x85" * 100_000 + b".", "nested", id="tuples"),
        pytest.param(b"]q\x00h\x00a.", "nested", id="cycle"),
        pytest.param(
            b"})" + b"q\x00h\x00\x86" * 60 + b"Ns.", "where str belongs", id="key-that-hashes-for-ever"
        ),
        pytest.param(b"Nr\xff\xff\xff\xff.", "NoneType", id="huge-memo-index"),
        pytest.param(b"cdecimal\nDecimal\n}b.", "Global", id="state-set-on-a-class"),
        pytest.param(b"(ios\nsystem\n.", "INST", id="other-instruction"),
    ],
)
def test_a_hostile_pickle_is_refused_with_its_reason(data, reason):
    with pytest.raises(PetastormMetadataError, match=reason):
        load(data)


def outcome(data):
    try:
        return type(load(data))
    except PetastormMetadataError as error:
        return type(error)


@pytest.mark.filterwarnings("ignore:.*invalid (octal )?escape sequence")
@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_any_damage_gives_a_schema_or_our_error(foreign, protocol):
    data = foreign_pickle(foreign, protocol)
    assert set(map(outcome, damaged_copies(data, 700))) == {Unischema, PetastormMetadataError}


def test_any_rearrangement_of_valid_instructions_gives_a_schema_or_our_error(foreign):
    data, rng = foreign_pickle(foreign, 2), random.Random(0)
    starts = [position for _, _, position in pickletools.genops(data)]
    steps = [data[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]

    def rearranged():
        copy = list(steps)
        copy[rng.randrange(len(copy))] = rng.choice(steps)
        return b"".join(copy)

    assert {outcome(rearranged()) for _ in range(1500)} == {Unischema, PetastormMetadataError}
