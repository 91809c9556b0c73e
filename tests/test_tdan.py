"""Video super-resolution: against torchvision, Pillow, SciPy and scikit-image."""

import json
import shutil

import anybatch
import numpy as np
import pytest
import torch
from anybatch.models.loading import load
from anybatch.models.tdan import Tdan
from anybatch.models.tdan.deformable import DeformableConv
from anybatch.training.super_resolution import SuperResolution
from PIL import Image
from scipy import ndimage
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from support import command, randn, real_data, write_clips
from torch import nn
from torch.nn import functional as F
from torchvision.ops import deform_conv2d


def test_it_has_the_published_parameters():
    state = Tdan(output=1, alignment=0.25).network.state_dict()
    assert sum(each.numel() for each in state.values()) == 1_970_819
    assert {"deconv_3.weight", "off2d.bias", "up.0.2.bias", "up.1.weight", "recon_layer.9.conv2.weight"} < set(state)


class _InTwoParts(nn.Module):
    """Laid out as TDAN's classes `TDAN` and `TDAN_L`, or with `fuses` as `TDAN_F`. One block is repeated."""

    def __init__(self, blocks, scale, fuses):
        super().__init__()
        layers = dict(Tdan(output=1, alignment=1).network.named_children())
        block = layers.pop("recon_layer")[0]
        block.scale = scale
        last = {name: layers.pop(name) for name in ("fea_ex", "up")} | {"recon_layer": nn.Sequential(*[block] * blocks)}
        self.rec_net = nn.ModuleDict(last | ({"fuse": nn.Conv2d(384, 64, 3, padding=1)} if fuses else {}))
        self.align_net = nn.DataParallel(nn.ModuleDict(layers))
        for each in self.parameters():
            nn.init.normal_(each, std=0.04)

    def forward(self, frames):
        first, last = self.align_net.module, self.rec_net
        own = [first.residual_layer(first.conv_first(frame).relu()) for frame in frames.unbind(1)]
        aligned, features = list(frames.unbind(1)), list(own)
        for index in (0, 1, 3, 4):
            x = first.cr(torch.cat([own[2], own[index]], 1))
            x = first.dconv_1(x, first.off2d_1(x))
            x = first.deconv_2(x, first.off2d_2(x))
            x = features[index] = first.deconv_3(own[index], first.off2d_3(x))
            aligned[index] = first.recon_lr(first.dconv(x, first.off2d(x)))
        x = last.fea_ex(torch.cat(aligned, 1))
        x = last.fuse(torch.cat([*features, x], 1)) if "fuse" in last else x
        for block in last.recon_layer:
            x = x + block.conv2(block.conv1(x).relu()) * block.scale
        return last.up(x)


@pytest.mark.parametrize(("blocks", "scale", "fuses"), [(10, 1.0, False), (12, 0.1, False), (3, 0.5, True)])
@torch.no_grad()
def test_tdans_classes_in_two_parts_give_the_same_frames(tmp_path, blocks, scale, fuses):
    torch.manual_seed(0)
    torch.save(nn.DataParallel(theirs := _InTwoParts(blocks, scale, fuses)), tmp_path / "model.pt")
    model, low = Tdan(output=1, alignment=1), torch.rand(1, 5, 3, 6, 7) * 255
    assert load(model, str(tmp_path / "model.pt"), []).fresh == []
    torch.testing.assert_close(model.predict(low) / 255 - 0.5, theirs(low / 255 - 0.5), rtol=1e-4, atol=1e-4)


def test_a_run_from_tdan_f_resumes_and_evaluates_without_the_file(tmp_path, capfd):
    torch.save(_InTwoParts(2, 0.5, True), tmp_path / "model.pt")
    options = {"batch": 1, "imgsz": 4, "steps": 2, "eval_every": "never", "out": tmp_path / "run"}

    def stop(_):
        raise anybatch.StopTraining

    data = write_clips(tmp_path / "data", small_frames=True)
    run = anybatch.train(data, weights=tmp_path / "model.pt", callbacks=[stop], **options)
    (tmp_path / "model.pt").unlink()
    assert anybatch.train(run.path, resume=True).metrics[-1]["step"] == 2
    assert anybatch._engine.call(["eval", str(run.path)])
    assert "does not use" not in capfd.readouterr().err


def test_the_deformable_convolution_is_torchvisions_with_tdans_borders():
    torch.manual_seed(0)
    layer, x, offsets = DeformableConv(8, 2).double(), randn(2, 8, 5, 7), 1.5 * randn(2, 36, 5, 7, seed=1)
    inputs = [x.requires_grad_(), offsets.requires_grad_(), layer.weight]
    taps = torch.tensor([[row, column] for row in (-1, 0, 1) for column in (-1, 0, 1)])[..., None, None]
    places = (
        offsets.view(2, 2, 9, 2, 5, 7) + taps + torch.stack(torch.meshgrid(*map(torch.arange, (5, 7)), indexing="ij"))
    )
    inside = ((places >= 0) & (places < torch.tensor([5, 7])[:, None, None])).all(3).flatten(1, 2).double()
    # With the last row and column repeated, torchvision blends them with themselves.
    x_more, offsets_more, inside = (F.pad(each, (0, 1, 0, 1), "replicate") for each in (x, offsets, inside))
    wanted = deform_conv2d(x_more, offsets_more, layer.weight, padding=1, mask=inside)[..., :-1, :-1]
    found, weights = layer(x, offsets), randn(2, 8, 5, 7, seed=2)
    assert torch.allclose(found, wanted, atol=1e-12)
    for own, theirs in zip(
        *(torch.autograd.grad((each * weights).sum(), inputs) for each in (found, wanted)), strict=True
    ):
        assert torch.allclose(own, theirs, atol=1e-11)


@pytest.fixture
def seen(monkeypatch):
    """The clips that the model is given, in training and in evaluation. Its prediction is the nearest small pixel."""
    clips, frames = {True: [], False: []}, SuperResolution._frames

    def recorded(self, images, start, stop):
        low, high = frames(self, images, start, stop)
        # A probe numbers its made-up clips from 0, and comes before the first step. Only a loss has training mode.
        is_scored = clips[True] and not self._model.training
        if max(images.seeds) > 1000 or is_scored:
            clips[torch.is_grad_enabled()] += zip(
                *(each.byte().movedim(-3, -1).numpy() for each in (low, high)), strict=True
            )
        return low, high

    monkeypatch.setattr(SuperResolution, "_frames", recorded)
    monkeypatch.setattr(Tdan, "predict", lambda _, low: F.interpolate(low[:, 2], scale_factor=4))
    return clips


def resized(rgb, factor):
    """MATLAB's bicubic: Pillow's in floating point, on an image that is mirrored beyond its edges."""
    margin = 8
    padded = np.pad(rgb, ((margin, margin), (margin, margin), (0, 0)), "symmetric").astype(np.float32)
    size, cut = [round(side * factor) for side in padded.shape[1::-1]], round(margin * factor)
    planes = [Image.fromarray(padded[..., channel]).resize(size, Image.Resampling.BICUBIC) for channel in range(3)]
    return np.stack(planes, -1)[cut:-cut, cut:-cut].clip(0, 255)


def blurred(rgb):
    kernel = np.exp(-0.5 * ((np.arange(12) - 5.5) / 1.6) ** 2)
    for axis in (0, 1):
        rgb = ndimage.correlate1d(rgb.astype(float), kernel / kernel.sum(), axis, mode="reflect")
    return rgb[2::4, 2::4]


def scores_of(found, truth):
    found, truth = (rgb2ycbcr(each)[4:-4, 4:-4, 0] for each in (found, truth))
    options = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False, "data_range": 255}
    return [peak_signal_noise_ratio(truth, found, data_range=255), structural_similarity(found, truth, **options)]


@pytest.mark.parametrize(("name", "shrink"), [("bicubic", lambda rgb: resized(rgb, 0.25)), ("blur", blurred)])
def test_septuplets_are_shrunk_and_scored_as_the_references_do(tmp_path, seen, name, shrink):
    data = real_data("vimeo-septuplet")
    run = anybatch.train(data, batch=1, steps=1, imgsz=8, out=tmp_path, set={"degradation": name})
    folder = data / "sequences" / (data / "sep_testlist.txt").read_text().strip()
    frames = [np.asarray(Image.open(folder / f"im{number}.png")) for number in range(2, 7)]
    ((low, high),) = seen[False]
    assert np.array_equal(high, frames[2])
    assert np.abs(low - np.stack([*map(shrink, frames)])).max() <= 0.501
    scores = run.metrics[-1]["eval"]
    assert [scores["psnr"], scores["ssim"]] == pytest.approx(
        scores_of(low[2].repeat(4, 0).repeat(4, 1), high), rel=1e-9
    )
    plain = scores_of(resized(low[2], 4).round().astype(np.uint8), high)
    assert [scores["bicubic_psnr"], scores["bicubic_ssim"]] == pytest.approx(plain, rel=1e-4)


def turns(image):
    return [
        each
        for way in (image, image.swapaxes(-3, -2))
        for each in (way, *(np.flip(way, axes) for axes in (-2, -3, (-2, -3))))
    ]


@pytest.mark.parametrize("has_small_frames", [False, True])
def test_a_crop_is_one_part_of_five_consecutive_frames_turned_one_way(tmp_path, seen, has_small_frames):
    data = write_clips(tmp_path / "data", small_frames=has_small_frames)
    run = anybatch.train(
        data, model=None if has_small_frames else "tdan", batch=40, steps=1, imgsz="6x4", out=tmp_path / "run"
    )
    assert ('degradation = "files"' in (run.path / "recipe.toml").read_text()) == has_small_frames

    def clip(kind, name, split="train"):
        return np.stack([Image.open(data / split / kind / name / f"frame{number}.png") for number in range(5, 12)])

    places = {}
    for name in "ab":
        high = clip("HR", name)
        low = (
            clip("LR_bicubic", name) if has_small_frames else np.stack([resized(each[:32, :40], 0.25) for each in high])
        )
        for first, y, x in np.ndindex(3, 5, 7):
            for height, width in ((4, 6), (6, 4)):
                pair = (
                    low[first : first + 5, y : y + height, x : x + width],
                    high[first + 2, 4 * y :, 4 * x :][: 4 * height, : 4 * width],
                )
                for way, (small, large) in enumerate(zip(*map(turns, pair), strict=True)):
                    if large.shape == (16, 24, 3) and small.shape == (5, 4, 6, 3):
                        places[large.tobytes()] = small, first, way
    found = [(low, *places[high.tobytes()]) for low, high in seen[True]]
    assert all(np.abs(low - wanted.astype(float)).max() <= 0.501 for low, wanted, _, _ in found)
    assert (len(found), len({first for *_, first, _ in found}), len({way for *_, way in found})) == (40, 3, 8)
    # Every frame is scored, and a window runs backwards past an end.
    assert np.array_equal([high for _, high in seen[False]], clip("HR", "c", "val")[:, :32, :40])
    first, last = seen[False][0][0], seen[False][-1][0]
    assert np.array_equal([first[:2], last[:2]], [first[:2:-1], last[:2:-1]])


def test_the_loss_falls_and_the_run_can_be_scored_again(tmp_path):
    run = anybatch.train(
        write_clips(tmp_path / "data"),
        model="tdan",
        batch=2,
        steps=12,
        imgsz=6,
        eval_every="100%",
        out=tmp_path / "run",
    )
    for term in ("output_loss", "alignment_loss"):
        assert run.metrics[11][term] < run.metrics[0][term] / 3
    assert json.loads(command("eval", run.path, "--json").out) == pytest.approx(run.metrics[-1]["eval"], rel=1e-4)


def test_other_clips_with_the_same_frame_names_cannot_resume_a_run(tmp_path):
    data = write_clips(tmp_path / "data")
    options = {"model": "tdan", "batch": 1, "steps": 1, "imgsz": 4, "eval_every": "never", "out": tmp_path / "run"}
    anybatch.train(data, **options)
    anybatch.train(data.rename(tmp_path / "moved"), resume=True, **options)
    (tmp_path / "moved/train/HR/a").rename(tmp_path / "moved/train/HR/z")
    with pytest.raises(anybatch.RefusedError, match="have changed"):
        anybatch.train(tmp_path / "moved", resume=True, **options)


def test_shrunken_frames_are_never_taken_for_the_truth(tmp_path, capfd):
    data = write_clips(tmp_path / "data", small_frames=True) / "train"
    shutil.copytree(data / "LR_bicubic", data / "BDx4")
    for old, new in (("HR", "GT"), ("LR_bicubic", "BIx4")):
        (data / old).rename(data / new)
    run = anybatch.train(data, steps=0, imgsz=4, out=tmp_path / "run")
    messages = capfd.readouterr().err
    assert ("train 1 clip, val 1" in messages, "labels-unused" in messages) == (True, True)
    assert 'degradation = "files"' in (run.path / "recipe.toml").read_text()


@pytest.mark.parametrize(
    ("damage", "options", "words"),
    [
        (lambda data: None, {"imgsz": 48}, "is 10x8 at low resolution, and must be 48x48; lower --imgsz"),
        (lambda data: None, {"set": {"augment.mosaic": 1.0}}, "must be 0 for this model"),
        (lambda data: (data / "train/LR_bicubic/a/frame7.png").unlink(), {}, "7 high-resolution frames and 6 low"),
        (
            lambda data: Image.new("RGB", (9, 8)).save(data / "train/LR_bicubic/b/frame9.png"),
            {},
            "is 9x8, and must be 10x8",
        ),
        (lambda data: [(data / f"val/HR/c/frame{n}.png").unlink() for n in (5, 6, 7)], {}, "has 4 frames, and needs 5"),
        (
            lambda data: [*map(shutil.rmtree, data.glob("*/LR_bicubic"))],
            {"set": {"degradation": "files"}},
            "has no LR_bicubic",
        ),
    ],
)
def test_bad_clips_are_refused(tmp_path, damage, options, words):
    damage(data := write_clips(tmp_path / "data", small_frames=True))
    with pytest.raises(anybatch.RefusedError, match=words):
        anybatch.train(data, out=tmp_path / "run", **{"model": "tdan", "imgsz": 6} | options)
