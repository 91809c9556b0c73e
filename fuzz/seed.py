"""Writes the inputs that fuzzing starts from: python fuzz/seed.py"""

from __future__ import annotations

import io
import json
import struct
from pathlib import Path

from PIL import Image

SEPARATOR = b"\n%%\n"


def encoded(kind: str, mode: str = "RGB") -> bytes:
    image, file = Image.new(mode, (20, 16), 1), io.BytesIO()
    exif = image.getexif()
    exif[0x0112] = 6 if mode == "RGB" else 1
    image.save(file, kind, exif=exif)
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


RLE = [{"size": [16, 20], "counts": counts} for counts in ([20, 300], "d0\\9")]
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
        b"filename;width;height;class;xmin;ymin;xmax;ymax\r\na.png;20;16;cat;1;2;9;8\r\n",
    ],
    "tfrecord": [b"item { id: 1 name: 'c\\141t' display_name: \"a\" }" + SEPARATOR + record()],
    "image": [encoded(kind) for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF")],
}

if __name__ == "__main__":
    for target, seeds in SEEDS.items():
        (folder := Path(__file__).parent / "corpus" / target).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (folder / f"seed-{number}").write_bytes(seed)
