"""The `anybatch` command."""

import sys

from . import _engine
from ._interrupts import discard_unread_output


def main() -> int:
    status = _engine.main(sys.argv[1:])
    # Python exits with 120 if it cannot flush what is buffered.
    discard_unread_output()
    # NCCL warns if it is not shut down, but after a failure that could wait for the dead.
    if status == 0 and (dist := sys.modules.get("torch.distributed")) and dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
