"""Answers the command's requests: one JSON line in, one JSON line out."""

from __future__ import annotations

import json
import math
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from ..step.devices import choose
from .checks import Checks
from .demo import Comparison
from .peak import meter_of


def _methods(device: str) -> dict[str, Callable[..., dict[str, object]]]:
    where = choose(device).torch
    meter = meter_of(where)
    checks, comparison = Checks(where, meter), Comparison(where, meter)
    return {
        "environment": checks.environment,
        "check": checks.measure,
        "plain": comparison.plain,
        "plain_within": comparison.plain_within,
        "step_within": comparison.step_within,
    }


def _finite(answer: dict[str, object]) -> dict[str, object]:
    """JSON has no NaN."""
    return {key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in answer.items()}


def serve(device: str) -> None:
    """Ends after an error, since a CUDA error can leave the context unusable."""
    # The command hears Ctrl-C too, and ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with os.fdopen(os.dup(1), "w") as answers:
        # Whatever a library prints must not be taken for an answer.
        os.dup2(2, 1)
        try:
            methods = _methods(device)
            for line in sys.stdin:
                request: dict[str, Any] = json.loads(line)
                answer = methods[request.pop("method")](**request)
                print(json.dumps({"Ok": _finite(answer)}), file=answers, flush=True)
        except Exception as error:
            print(json.dumps({"Err": f"{type(error).__name__}: {error}"}), file=answers, flush=True)
