"""A JPEG file has Pillow's pixels, which saved models were trained on, whichever library decodes it."""

from io import BytesIO
from itertools import product

import numpy as np
import pytest
from PIL import Image

from data_loaders.petastorm.codecs import CompressedImageCodec
from data_loaders.petastorm.errors import DecodeFieldError
from data_loaders.petastorm.unischema import UnischemaField
from data_loaders.petastorm_format import cell_files


def jpeg(size, mode="RGB", **options):
    noise = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    Image.fromarray(noise).convert(mode).save(stream := BytesIO(), "JPEG", **options)
    return stream.getvalue()


def decoded(data):
    return CompressedImageCodec("jpeg").decode(UnischemaField("image", np.uint8, None), data)


@pytest.mark.parametrize("unused", ["_pillow", "_simplejpeg"])
def test_either_library_alone_gives_pillows_pixels(monkeypatch, unused):
    monkeypatch.setattr(cell_files, unused, lambda: None)
    sizes = [(1, 1), (2, 3), (17, 4), (33, 50), (64, 64)]
    for size, mode, subsampling, progressive, quality in product(
        sizes, ("RGB", "L"), range(3), (0, 1), (30, 95)
    ):
        data = jpeg(size, mode, subsampling=subsampling, progressive=progressive, quality=quality)
        np.testing.assert_array_equal(decoded(data), np.array(Image.open(BytesIO(data))), strict=True)


def test_cmyk_is_converted_as_by_pillow_and_a_truncated_file_is_refused():
    data = jpeg((20, 20), "CMYK")
    np.testing.assert_array_equal(decoded(data), np.array(Image.open(BytesIO(data)).convert("RGB")))
    with pytest.raises(DecodeFieldError, match="truncated"):
        decoded(jpeg((64, 64))[:-500])
