"""TIFF as cameras, scanners and GIS tools write it, and `--levels` and `--bands`."""

import json
import warnings

import anybatch
import numpy as np
import pytest
import tifffile
import torch
from own_models import Grid
from PIL import Image
from stored_values import read_toml

SHAPE = (45, 70)


def noise(*bands, high=256, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, high, (*SHAPE, *bands)).astype(dtype)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "classes.txt").write_text("cat")
    (tmp_path / "data" / "a.txt").write_text("0 0.5 0.5 0.5 0.5")
    return tmp_path / "data" / "a.tif"


def load(file, **options):
    """The pixels, and the warnings."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        batch = next(iter(anybatch.Loader(file.parent, batch=1, **options)))
    return batch.images[0].permute(1, 2, 0).numpy(), " ".join(str(each.message) for each in said)


def scaled(values, low, high):
    levels = np.floor((np.nan_to_num(values.astype(float), nan=low) - low) * (255 / (high - low)) + 0.5)
    return np.broadcast_to(levels.clip(0, 255).reshape(*SHAPE, -1), (*SHAPE, 3))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "layout",
    [
        {"bigtiff": True, "byteorder": ">"},
        {"tile": (32, 32), "compression": "zlib", "predictor": True},
        {"tile": (32, 32), "planarconfig": "separate"},
        {"rowsperstrip": 7, "planarconfig": "separate", "compression": "zlib"},
        {"photometric": "minisblack", "planarconfig": "contig"},
    ],
    ids=str,
)
def test_any_layout_gives_the_pixels_that_were_written(file, layout, dtype):
    top = np.iinfo(dtype).max
    pixels = noise(3, high=top + 1, dtype=dtype)
    stored = np.moveaxis(pixels, 2, 0) if layout.get("planarconfig") == "separate" else pixels
    tifffile.imwrite(file, stored, **{"photometric": "rgb"} | layout)
    found, said = load(file)
    np.testing.assert_array_equal(found, scaled(pixels, 0, top))
    assert not said


@pytest.mark.parametrize(
    ("mode", "options", "tolerance"),
    [
        ("1", {"compression": "group4"}, 0),
        ("1", {"compression": "group3"}, 0),
        ("1", {"compression": "group4", "tiffinfo": {262: 0, 266: 2, 278: 8}}, 0),
        ("1", {}, 0),
        ("P", {"compression": "tiff_lzw"}, 1),
        ("LA", {}, 0),
        ("CMYK", {}, 1),
        ("RGB", {"compression": "jpeg"}, 4),
        ("RGB", {"tiffinfo": {274: 3}}, 0),
    ],
    ids=str,
)
def test_scans_match_pillow(file, mode, options, tolerance):
    Image.fromarray(noise(3)).resize((14, 9)).resize(SHAPE[::-1]).convert(mode).save(file, **options)
    with Image.open(file) as image:
        np.testing.assert_allclose(load(file)[0].astype(int), np.asarray(image.convert("RGB")), atol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "automatic"),
    [
        (np.uint16, 200, 3900, (0, 4095)),
        (np.uint16, 7000, 8000, (7000, 8000)),
        (np.int16, -1000, 3000, (-1000, 3000)),
        (np.uint32, 0, 1000, (0, 1023)),
        (np.float16, -2, 6, (-2, 6)),
        (np.float32, 18.5, 37, (18.5, 37)),
        (np.float64, 0, 255, (0, 255)),
    ],
)
def test_deep_images_are_warned_of_and_scaled(file, dtype, low, high, automatic):
    pixels = np.where(noise() < 200, low + (noise() // 8) / 32 * (high - low), high).astype(dtype)
    tifffile.imwrite(file, pixels)
    assert "--levels {}:{} suits".format(*automatic) in load(file)[1]
    for levels, ends in (("auto", automatic), ((low + 1, high - 1), (low + 1, high - 1))):
        found, said = load(file, levels=levels)
        np.testing.assert_array_equal(found, scaled(pixels, *ends))
        assert not said


def test_chosen_levels_that_turn_most_pixels_white_are_warned_of(file):
    tifffile.imwrite(file, noise(high=4096, dtype=np.uint16))
    assert "--levels 0:4095 suits" in load(file, levels="0:255")[1]


def test_missing_data_does_not_decide_the_levels(file):
    pixels = np.where(noise() < 128, 10, 20).astype(np.float32)
    pixels[:9], pixels[9:12] = -9999, np.nan
    tifffile.imwrite(file, pixels, extratags=[(42113, "s", 0, "-9999")])
    np.testing.assert_array_equal(load(file, levels="auto")[0], scaled(pixels, 10, 20))


def test_bands_and_pages_are_chosen_and_overviews_are_no_pages(file):
    pixels = noise(5)
    for stored, noun in ((pixels, "bands"), (np.moveaxis(pixels, 2, 0), "pages")):
        tifffile.imwrite(file, stored, photometric="minisblack", planarconfig="contig" if noun == "bands" else None)
        assert f"has 5 {noun}" in load(file)[1]
        for bands, taken in (((5, 1, 3), [4, 0, 2]), (4, [3] * 3)):
            found, said = load(file, bands=bands)
            np.testing.assert_array_equal(found, pixels[..., taken])
            assert not said
        with pytest.raises(anybatch.RefusedError, match="band 6, but the image has 5 bands"):
            anybatch._engine.call(["check", str(file.parent), "--bands", "6"])
    with tifffile.TiffWriter(file) as writer:
        writer.write(pixels[..., :3])
        writer.write(pixels[::2, ::2, :3], subfiletype=1)
    assert not load(file)[1]
    Image.fromarray(pixels[..., :4]).save(file, "PNG")
    np.testing.assert_array_equal(load(file, bands=(4, 1, 2))[0], pixels[..., [3, 0, 1]])


def test_damage_gives_a_plain_message_and_no_panic(file, capfd):
    tifffile.imwrite(file, noise(3), tile=(32, 32), compression="zlib")
    whole, chance, refused = file.read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        damaged = bytearray(whole[: chance.choice([len(whole), 300, 5000])])
        damaged[chance.integers(4, 260)] = chance.integers(256)
        file.write_bytes(damaged)
        try:
            anybatch._engine.call(["check", str(file.parent)])
        except anybatch.RefusedError:
            refused += 1
    printed = "".join(capfd.readouterr())
    assert refused > 100
    assert not any(word in printed for word in ("panic", "bug", "\\x", "IFD"))


def test_a_jpeg_without_its_end_marker_has_the_same_pixels(file):
    for progressive in (False, True):
        Image.fromarray(noise(3)).save(file, "JPEG", progressive=progressive)
        whole = load(file)[0].copy()
        file.write_bytes(file.read_bytes()[:-2])
        np.testing.assert_array_equal(load(file)[0], whole)


@pytest.mark.parametrize(
    ("options", "words"), [({"levels": "9:1"}, "LOW below HIGH"), ({"bands": (0, 1, 2)}, "from 1")]
)
def test_bad_settings_are_refused(file, options, words):
    with pytest.raises(anybatch.RefusedError, match=words):
        anybatch.Loader(file.parent, **options)


def test_a_run_keeps_its_levels_and_bands_for_resuming_eval_and_predict(file, tmp_path):
    seen = []

    class Recorded(Grid):
        def forward(self, images, record=seen.append):
            record(images[0, :, 0, 0].detach() * 255)
            return super().forward(images)

    def saw_the_chosen_bands():
        torch.testing.assert_close(seen[-1].float(), torch.tensor([255.0, 0, 51]))
        seen.clear()

    for name in "ab":
        pixels = np.full((*SHAPE, 4), [819, 0, 7, 4095], np.uint16)
        tifffile.imwrite(file.with_stem(name), pixels, photometric="minisblack", planarconfig="contig")
        (file.parent / f"{name}.txt").write_text("0 0.5 0.5 0.5 0.5")
    recipe = {"model": Recorded, "batch": 2, "levels": "auto", "bands": [4, 2, 1], "augment": "none"}
    run = anybatch.train(file.parent, steps=1, out=tmp_path / "run", eval_every="never", **recipe)
    saw_the_chosen_bands()
    stored = read_toml(run.path / "recipe.toml")
    assert (stored["levels"], stored["bands"]) == ("0:4095", [4, 2, 1])
    assert len(anybatch.train(file.parent, steps=2, out=run.path, resume=True, **recipe).metrics) == 3
    saw_the_chosen_bands()
    assert "box_ap" in json.loads(anybatch._engine.call(["eval", str(run.path), "--trust-code", "--json"]))
    saw_the_chosen_bands()
    run.predict(file)
    saw_the_chosen_bands()
    run.predict(file, levels="0:819", bands="1")
    torch.testing.assert_close(seen[-1].float(), torch.tensor([255.0] * 3))
