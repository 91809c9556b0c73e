"""The loader decodes the pixels that Pillow does."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from support import real_data, rust_example


@pytest.fixture(scope="module")
def decoder() -> str:
    return rust_example("decode")


def assert_matches_pillow(decoder: str, path: Path) -> None:
    with Image.open(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        is_jpeg = image.format == "JPEG"
        upright = ImageOps.exif_transpose(image)
    if upright.mode == "I;16":
        # Pillow's own conversion clips 16-bit levels at 255.
        upright = Image.fromarray(np.round(np.asarray(upright) / 257).astype(np.uint8))
    expected = np.asarray(upright.convert("RGB"), dtype=int)

    command = [decoder, str(path), str(upright.width), str(upright.height), str(orientation)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    error = np.abs(np.frombuffer(output, np.uint8).reshape(expected.shape) - expected)
    # The JPEG standard leaves the rounding of its transform, upsampling and colour conversion open.
    assert error.max() <= (2 if is_jpeg else 0), path.name


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
def test_odd_images(decoder: str) -> None:
    paths = sorted(path for path in real_data("odd-images").iterdir() if not path.name.startswith("LICENSE"))
    assert paths
    for path in paths:
        assert_matches_pillow(decoder, path)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(
    ("mode", "subsampling"), [("RGB", "4:4:4"), ("RGB", "4:2:2"), ("RGB", "4:2:0"), ("L", "4:4:4"), ("CMYK", "4:4:4")]
)
def test_jpeg_variants(decoder: str, tmp_path: Path, mode: str, subsampling: str, progressive: bool) -> None:
    # Neither side is a whole number of blocks.
    y, x = np.mgrid[:75, :101]
    waves = np.stack([np.sin(x / 9), np.cos(y / 7), np.sin((x + y) / 11)], axis=-1)
    path = tmp_path / "waves.jpg"
    image = Image.fromarray((128 + 100 * waves).astype(np.uint8)).convert(mode)
    image.save(path, subsampling=subsampling, progressive=progressive)
    assert_matches_pillow(decoder, path)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("RGB", "tiff_lzw"), ("L", "packbits"), ("RGBA", "tiff_adobe_deflate"), ("I;16", None)],
)
def test_tiff_variants(decoder: str, tmp_path: Path, mode: str, compression: str) -> None:
    noise = np.random.default_rng(0).bytes(4 * 31 * 17)
    Image.frombytes(mode, (31, 17), noise).save(path := tmp_path / "noise.tif", compression=compression)
    assert_matches_pillow(decoder, path)
