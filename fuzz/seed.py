"""Writes the inputs that fuzzing starts from: python fuzz/seed.py"""

from __future__ import annotations

import io
import json
import struct
import tarfile
from base64 import b64encode
from pathlib import Path

from PIL import Image

SEPARATOR = b"\n%%\n"


def encoded(kind: str, mode: str = "RGB", **options: str) -> bytes:
    image, file = Image.new(mode, (20, 16), 1), io.BytesIO()
    exif = image.getexif()
    exif[0x0112] = 6 if mode == "RGB" else 1
    image.save(file, kind, exif=exif, **options)
    return file.getvalue()


def field(number: int, payload: bytes) -> bytes:
    length = len(payload)
    return bytes([number << 3 | 2, *([length] if length < 128 else [length & 127 | 128, length >> 7])]) + payload


def record() -> bytes:
    png, sides = field(1, field(1, encoded("PNG", "L"))), {"xmin": 0.1, "ymin": 0.1, "xmax": 0.5, "ymax": 0.9}
    features = {
        "encoded": png,
        "object/mask": png,
        "object/class/label": field(3, field(1, b"\1")),
        "object/class/text": field(1, field(1, b"cat")),
        **{f"object/bbox/{side}": field(2, field(1, struct.pack("<f", value))) for side, value in sides.items()},
    }
    entries = (field(1, f"image/{name}".encode()) + field(2, value) for name, value in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def coco(segmentation: object) -> bytes:
    annotation = {"image_id": 1, "category_id": "2", "bbox": [1, 2, 8.5, 9], "area": 3, "segmentation": segmentation}
    images = [{"id": 1, "file_name": "a.png", "width": 20, "height": 16}]
    return json.dumps({"images": images, "annotations": [annotation], "categories": [{"id": 2, "name": "a"}]}).encode()


def checkpoints() -> list[bytes]:
    folder = Path(__file__).parents[1] / "tests" / "stored" / "tensorflow" / "plain"
    index, data = (next(folder.glob(pattern)).read_bytes() for pattern in ("*.index", "*.data-*"))
    # The last entry is that of `words`, the one tensor that is not read. Three lengths come before its name.
    seeds = [index, index[: index.index(b"words") - 3] + SEPARATOR + data]
    for mode in ("w", "w:gz"):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
            archive.add(folder, "top")
        seeds.append(file.getvalue())
    return seeds


RLE = [{"size": [16, 20], "counts": counts} for counts in ([20, 300], "d0\\9")]
POINTS = [[1, 1], [9, 1], [5, 9]]
SHAPES = [
    {"label": "a", "points": POINTS, "group_id": 1},
    {"label": "a", "points": POINTS[:2], "group_id": 1, "shape_type": "circle"},
    {
        "label": "a",
        "points": POINTS[:2],
        "group_id": 1,
        "shape_type": "mask",
        "mask": b64encode(encoded("PNG", "L")).decode(),
    },
]
REGIONS = [
    {"name": "polygon", "all_points_x": [1, 9, 5], "all_points_y": [1, 1, 9]},
    {"name": "ellipse", "cx": 9, "cy": 9, "rx": 3, "ry": 2, "theta": 1},
]
VALUES = [
    {"x": 9, "y": 9, "width": 40, "height": 30, "rotation": 9, "labels": ["a"]},
    {"points": POINTS, "labels": ["a"]},
    {"rle": [0, 0, 5, 0, 57, 27, 255, 255, 130, 127, 255, 128], "labels": ["a"]},
]
TOOLS = [
    {"shapes": SHAPES, "imagePath": "a.png", "imageWidth": 20, "imageHeight": 16},
    {
        "a": {
            "filename": "a.png",
            "regions": [{"shape_attributes": each, "region_attributes": {"k": "a"}} for each in REGIONS],
        }
    },
    [{"image": "a.png", "annotations": [{"label": "a", "coordinates": {"x": 9, "y": 9, "width": 4, "height": 3}}]}],
    [{"data": {"image": "a.png"}, "annotations": [{"result": [{"from_name": "a", "value": each} for each in VALUES]}]}],
]
SEEDS = {
    "yolo": [b"train: [.]\nnc: 2\nnames: {0: &a a, 1: *a}" + SEPARATOR + b"1 0,5 0,5 0,2 0,2\n0 .1 .1 .9 .1 .5 .8 # x"],
    "xml": [
        b"<annotation><filename>a.png</filename><size><width>20</width><height>16</height></size><object><name>a</name>"
        b"<difficult>1</difficult><bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox></object>"
        b"</annotation>",
        b"<annotations><meta/><image name='a.png' subset='val'><polygon label='a' points='1,1;9,1;5,9'/>"
        b"<box label='a' xtl='1' ytl='2' xbr='9' ybr='8' rotation='9'/><ellipse label='a' cx='9' cy='9' rx='3' ry='2'/>"
        b"<mask label='b' left='1' top='1' width='3' height='2' rle='1, 3, 2'/></image></annotations>",
    ],
    "coco": [coco(each) for each in [[[1, 2, 9, 2, 5, 11]], *RLE]],
    "csv": [
        b'ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\na,/m/1,"0,1",0.3,0.2,0.4,-1\n',
        b"cat,1,2,8,6,a.png,20,16",
        b"filename;width;height;class;xmin;ymin;xmax;ymax\r\na.png;20;16;cat;1;2;9;8\r\n",
    ],
    "tfrecord": [b"item { id: 1 name: 'c\\141t' display_name: \"a\" }" + SEPARATOR + record()],
    "image": [encoded(kind) for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF")],
    "json": [json.dumps(each).encode() for each in TOOLS],
    "rows": [
        b"Car 0 0 -1.5 1 2 9 8 1.5 1.6 3.9 0 1 13 -1\nDontCare -1 -1 -10 0 0 4 4 -1 -1 -1 -1000 -1000 -1000 -10",
        b"1,2,8,6,1,4,0,0\n0,0,4,4,0,0,0,0,",
        b"imagesource:a\ngsd:null\n9 0 19 9 9 15 0 9 ship 1",
    ],
    "masks": [
        names + SEPARATOR + encoded(kind, mode)
        for names in (b"cat", b"1 0 0\tcat")
        for kind, mode in (("PNG", "L"), ("PNG", "P"), ("BMP", "RGB"), ("TIFF", "I;16"))
    ],
    "checkpoint": checkpoints(),
    "tiff": [
        *(encoded("TIFF", mode) for mode in ("RGB", "P", "CMYK", "YCbCr", "LAB", "F", "I;16")),
        *(encoded("TIFF", "1", compression=name) for name in ("group3", "group4", "packbits")),
        *(encoded("TIFF", compression=name) for name in ("tiff_lzw", "jpeg", "tiff_adobe_deflate")),
    ],
}

if __name__ == "__main__":
    for target, seeds in SEEDS.items():
        (folder := Path(__file__).parent / "corpus" / target).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (folder / f"seed-{number}").write_bytes(seed)
