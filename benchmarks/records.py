"""Holds every fourth record of a TFRecord shard out, for anybatch and the torchvision baseline alike.

python benchmarks/records.py tfrecord-masks/train_data-00000-of-00001 OUT
"""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path

HEADER_BYTES, FOOTER_BYTES = 12, 4


def frames(shard: Path) -> Iterator[bytes]:
    """Each record with its length and checksums."""
    contents, start = shard.read_bytes(), 0
    while start < len(contents):
        end = start + HEADER_BYTES + int.from_bytes(contents[start : start + 8], "little") + FOOTER_BYTES
        yield contents[start:end]
        start = end


def _fields(message: bytes) -> Iterator[bytes]:
    """The values of a protobuf message whose fields are all delimited by a length, as an Example's are."""
    at = 0
    while at < len(message):
        # One byte of tag, then the length in groups of seven bits.
        start = 1 + next(place for place in range(at + 1, len(message)) if message[place] < 128)
        at = start + sum((byte & 127) << 7 * group for group, byte in enumerate(message[at + 1 : start]))
        yield message[start:at]


def features(frame: bytes) -> dict[str, list[bytes]]:
    """A list of numbers comes as one packed value."""
    (entries,) = _fields(frame[HEADER_BYTES:-FOOTER_BYTES])
    pairs = (tuple(_fields(entry)) for entry in _fields(entries))
    return {key.decode(): [value for kind in _fields(feature) for value in _fields(kind)] for key, feature in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shard", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    records = list(frames(options.shard))
    (options.out / "val.record").write_bytes(b"".join(records[3::4]))
    del records[3::4]
    (options.out / "train.record").write_bytes(b"".join(records))
    for label_map in options.shard.parent.glob("*.pbtxt"):
        shutil.copyfile(label_map, options.out / label_map.name)


if __name__ == "__main__":
    main()
