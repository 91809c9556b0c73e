"""A memory budget inside the user's own loop: `anybatch.wrap`, and `anybatch run`."""
