import io
import struct
import sys
import zipfile
import zlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from PIL import Image
from pyspark.sql import types as T

from data_loaders.petastorm.codecs import (
    CompressedImageCodec,
    CompressedNdarrayCodec,
    NdarrayCodec,
    ScalarCodec,
)
from data_loaders.petastorm.errors import DecodeFieldError
from data_loaders.petastorm.unischema import UnischemaField
from data_loaders.petastorm_format import schema
from data_loaders.petastorm_format.schema import decode_cells
from tests.petastorm_api.fuzzing import damaged_copies

NPY, NPZ, PNG, JPEG = (
    NdarrayCodec(),
    CompressedNdarrayCodec(),
    CompressedImageCodec(),
    CompressedImageCodec("jpeg", 95),
)
IMAGE_KINDS = [(np.uint8, (5, 4)), (np.uint8, (5, 4, 3)), (np.uint16, (5, 4)), (np.uint16, (5, 4, 3))]


def encode(codec, value):
    return bytes(codec.encode(UnischemaField("x", value.dtype.type, value.shape, codec), value))


def decode(codec, data):
    return codec.decode(UnischemaField("x", np.uint8, (None,), codec), data)


def noise(dtype, shape):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype=dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def filtered(lines, pixel_bytes):
    """Line n gets PNG's filter n."""
    result, above = bytearray(), bytes(len(lines[0]))
    for kind, line in enumerate(lines):
        result.append(kind)
        for value, a, b, c in zip(
            line, bytes(pixel_bytes) + line, above, bytes(pixel_bytes) + above, strict=False
        ):
            _, _, paeth = min((abs(a + b - c - guess), rank, guess) for rank, guess in enumerate((a, b, c)))
            result.append((value - (0, a, b, (a + b) // 2, paeth)[kind]) % 256)
        above = line
    return result


def png_by_the_specification(image, claimed_size=None):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width = claimed_size or image.shape[:2]
    header = struct.pack(">IIBBBBB", width, height, 8 * image.itemsize, 2 * (image.ndim == 3), 0, 0, 0)
    lines = filtered(
        [line.astype(image.dtype.newbyteorder(">")).tobytes() for line in image], image[0, 0].nbytes
    )
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(lines))
        + chunk(b"IEND", b"")
    )


def npy_header(shape, descr="<f8"):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def zipped(content, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        archive.writestr("arr.npy", content)
    return stream.getvalue()


@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes(endianness="="),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_arrays_are_stored_as_numpy_reads_them_and_come_back_writable(value):
    value = value.T
    npy, npz = encode(NPY, value), encode(NPZ, value)
    for copy in (
        np.load(io.BytesIO(npy)),
        np.load(io.BytesIO(npz))["arr"],
        decode(NPY, npy),
        decode(NPZ, npz),
    ):
        np.testing.assert_array_equal(copy, value)
        assert (copy.dtype.name, copy.shape, copy.flags.writeable) == (value.dtype.name, value.shape, True)


@pytest.mark.parametrize(("dtype", "shape"), IMAGE_KINDS)
def test_png_keeps_its_bit_depth_and_channel_order(dtype, shape):
    image = noise(dtype, shape)
    assert_same(decode(PNG, png_by_the_specification(image)), image)
    assert_same(decode(PNG, encode(PNG, image)), image)


def test_jpeg_is_rgb_and_follows_its_quality():
    red = np.full((16, 16, 3), (250, 10, 10), np.uint8)
    data = encode(JPEG, red)
    np.testing.assert_allclose(Image.open(io.BytesIO(data)).getpixel((8, 8)), (250, 10, 10), atol=4)
    np.testing.assert_allclose(decode(JPEG, data).astype(int), red, atol=4)
    image = noise(np.uint8, (32, 32, 3))
    assert len(encode(CompressedImageCodec("jpeg", 10), image)) < len(encode(JPEG, image))


def test_a_palette_image_is_rgb_and_an_alpha_channel_is_refused():
    def saved(image):
        stream = io.BytesIO()
        image.save(stream, "PNG")
        return stream.getvalue()

    assert decode(PNG, saved(Image.new("P", (1, 1), (9, 8, 7)))).tolist() == [[[9, 8, 7]]]
    with pytest.raises(DecodeFieldError, match="alpha"):
        decode(PNG, saved(Image.new("RGBA", (1, 1))))


def test_a_missing_image_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match=r"Pillow.*pip install .horovod-spark-ext\[images]"):
        decode(PNG, png_by_the_specification(noise(np.uint8, (2, 2, 3))))


@pytest.mark.parametrize(
    ("codec", "dtype", "shape", "value", "reason"),
    [
        (NPY, np.float32, (2,), np.zeros(2), "float32, but got an array of float64"),
        (NPY, np.float64, (2,), [0.0, 0.0], "got list"),
        (NPZ, np.float64, (None, 2), np.zeros((1, 3)), r"\(None, 2\), but got \(1, 3\)"),
        (NPZ, np.object_, (1,), np.array([{}]), "pickles"),
        (JPEG, np.uint16, (2, 2), np.zeros((2, 2), np.uint16), "JPEG holds uint8"),
        (PNG, np.uint8, (2, 2, 4), np.zeros((2, 2, 4), np.uint8), r"\(H, W, 3\)"),
        (ScalarCodec(T.StringType()), np.str_, (), 5, "string"),
        (ScalarCodec(T.LongType()), np.int64, (), [1, 2], "single value"),
    ],
)
def test_a_value_that_does_not_fit_its_field_is_named(codec, dtype, shape, value, reason):
    with pytest.raises((ValueError, TypeError), match=f"'x'.*{reason}"):
        codec.encode(UnischemaField("x", dtype, shape, codec), value)


@pytest.mark.parametrize(
    ("codec", "data", "reason"),
    [
        (NPY, npy_header((10**6, 10**6)), "8,000,000,000,000 bytes, and the limit"),
        (NPY, npy_header((10**12,), "|S0"), "limit"),
        (NPY, npy_header((10**6,)), "promises 8,000,000 bytes"),
        (NPY, npy_header((-1,)), "negative"),
        (NPY, npy_header((1,), "|O") + b"N.", "never loaded"),
        (NPY, b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "header has"),
        (NPY, b"\x80\x04N.", "not a .npy"),
        (NPZ, zipped(npy_header((10**6, 10**6))), "limit"),
        (NPZ, zipped(b"", zipfile.ZIP_BZIP2), "other than deflate"),
        (PNG, png_by_the_specification(noise(np.uint8, (1, 1)), (9000, 9000)), "9,000 x 9,000 pixels"),
        (PNG, png_by_the_specification(noise(np.uint16, (1, 1, 3)), (10**6, 10**6)), "pixels"),
        (PNG, b"GIF89a" + bytes(50), "not a PNG or JPEG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cell_over_a_limit_or_holding_a_pickle_is_refused(codec, data, reason):
    with pytest.raises(DecodeFieldError, match=f"'x'.*{reason}"):
        decode(codec, data)


def test_a_jpeg_that_claims_too_many_pixels_is_refused():
    data = bytearray(encode(JPEG, noise(np.uint8, (8, 8))))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 9000, 9000)
    with pytest.raises(DecodeFieldError, match="9,000 x 9,000"):
        decode(JPEG, bytes(data))


def test_a_zip_is_refused_by_the_size_that_it_would_expand_to():
    data = bytearray(encode(NPZ, np.zeros(4)))
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, 2**31)
    with pytest.raises(DecodeFieldError, match="2,147,483,648 bytes"):
        decode(NPZ, bytes(data))


@pytest.mark.parametrize("shape", [(100,), (None,)])
def test_cells_that_together_pass_the_limit_are_refused(monkeypatch, shape):
    monkeypatch.setattr(schema, "MAX_COLUMN_BYTES", 2000)
    with pytest.raises(DecodeFieldError, match="3 cells of column 'x'"):
        decode_cells(UnischemaField("x", np.float64, shape, NPZ), pa.array([encode(NPZ, np.zeros(100))] * 3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("codec", "dtype", "shape"),
    [(NPY, np.uint16, (3, 2)), (NPZ, np.uint16, (3, 2)), (JPEG, np.uint8, (8, 8, 3))]
    + [(PNG, *kind) for kind in IMAGE_KINDS],
)
def test_any_damage_to_a_cell_gives_an_array_or_our_error(codec, dtype, shape):
    field, data = UnischemaField("x", dtype, shape, codec), encode(codec, noise(dtype, shape))

    def outcome(damaged):
        try:
            return len(decode_cells(field, pa.array([data, damaged])))
        except DecodeFieldError:
            return "refused"

    assert set(map(outcome, [data, *damaged_copies(data, 400)])) == {2, "refused"}


def test_cells_are_stacked_where_shapes_agree_and_nulls_are_none():
    field = UnischemaField("x", np.int64, (None,), NPY, True)
    one, two = encode(NPY, np.arange(1)), encode(NPY, np.arange(2))
    assert_same(decode_cells(field, pa.chunked_array([[two], [two]])), np.array([[0, 1], [0, 1]]))
    short, null, long = decode_cells(field, pa.array([one, None, two]))
    assert (short.tolist(), null, long.tolist()) == ([0], None, [0, 1])


@pytest.mark.parametrize(
    ("dtype", "stored", "expected"),
    [
        (np.uint8, pa.array([255], pa.int16()), np.array([255], np.uint8)),
        (np.float32, pa.chunked_array([[0.1], [2.0]]), np.array([0.1, 2], np.float32)),
        (np.int64, pa.array([2**53 + 1, None]), np.array([2**53 + 1, None])),
        (np.int32, pa.array(["7"]), np.array([7], np.int32)),
        (np.bool_, pa.array(["false", "true"]), np.array([False, True])),
        (np.str_, pa.array([7]), np.array(["7"], object)),
        (np.bytes_, pa.array(["é"]), np.array(["é".encode()], object)),
        (Decimal, pa.array([Decimal("1.10")]), np.array([Decimal("1.10")])),
        (np.float32, pa.array([[1.0, 2.0]]), np.array([[1, 2]], np.float32)),
    ],
)
def test_native_values_arrive_in_the_declared_type(dtype, stored, expected):
    decoded = decode_cells(UnischemaField("x", dtype, ()), stored)
    assert_same(decoded, expected)
    assert decoded.flags.writeable


@pytest.mark.parametrize("stored", [[256], [256, None]])
def test_an_integer_outside_the_declared_type_is_an_error_not_a_wraparound(stored):
    with pytest.raises(DecodeFieldError, match=r"'x'.*256"):
        decode_cells(UnischemaField("x", np.uint8, ()), pa.array(stored))
