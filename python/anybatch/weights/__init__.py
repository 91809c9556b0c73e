"""Starting weights, from our own files and from those of the source tools."""

from .files import metadata_for
from .fitting import Loaded, load

__all__ = ["Loaded", "load", "metadata_for"]
