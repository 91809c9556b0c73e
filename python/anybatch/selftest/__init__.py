"""The tensor work of `anybatch doctor` and of the demo's comparison. It runs in a child process of the command."""
