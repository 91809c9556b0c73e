"""What cached measurements depend on, beside the recipe and the device."""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

_LIBRARIES = ("torch", "torchvision", "timm", "ultralytics")


def _version_of(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


@cache
def software_fingerprint() -> str:
    """A digest of anybatch's source files, its engine's build and the libraries' versions. It imports no library."""
    package, digest = Path(__file__).parent, hashlib.sha256()
    # An editor's lock file may end in .py and link to nothing.
    for source in sorted(filter(Path.is_file, package.rglob("*.py"))):
        digest.update(bytes(source.relative_to(package)) + b"\0" + source.read_bytes() + b"\0")
    # Reading the engine would take longer than all the rest, and each build has a time of its own.
    builds = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, sorted(package.glob("_engine*.so")))]
    digest.update(repr((builds, [_version_of(library) for library in _LIBRARIES])).encode())
    return digest.hexdigest()[:16]
