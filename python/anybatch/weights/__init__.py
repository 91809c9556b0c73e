"""Starting weights, from our own files and from those of the source tools."""

from .files import metadata_for
from .fitting import load
from .messages import warn

__all__ = ["load", "metadata_for", "warn"]
