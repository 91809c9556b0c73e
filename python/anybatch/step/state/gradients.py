"""Gradients that can be undone or rescaled before they join those that were there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from ..core import private


def nodes_behind(roots: Iterable[Tensor]) -> Iterator[Any]:
    waiting = list(seen := {root.grad_fn for root in roots})
    while waiting:
        if (node := waiting.pop()) is None:
            continue
        yield node
        earlier = {each for each, _ in node.next_functions} - seen
        seen |= earlier
        waiting += earlier


class Gradients:
    """Sets the leaves' `.grad` aside, so that `.grad` holds only what is computed from now on."""

    def __init__(self, leaves: Iterable[Tensor], *, complete: bool, outer: Gradients | None = None) -> None:
        """Unless `leaves` is `complete`, others are looked for in each graph, such as a loss's own parameters."""
        self._complete, self._outer = complete, outer
        self._earlier: dict[Tensor, Tensor | None] = {}
        self._include(leaves)

    def _include(self, leaves: Iterable[Tensor]) -> None:
        new = [leaf for leaf in leaves if leaf not in self._earlier]
        if self._outer:
            self._outer._include(new)
        for leaf in new:
            self._earlier[leaf], leaf.grad = leaf.grad, None

    def nested(self) -> Gradients:
        return Gradients(self._earlier, complete=self._complete, outer=self)

    def expect(self, roots: Iterable[Tensor]) -> None:
        """Call before each backward."""
        if not self._complete:
            self._include(leaf for node in nodes_behind(roots) if (leaf := private.leaf_of(node)) is not None)

    def forget(self, leaves: Iterable[Tensor]) -> None:
        """For leaves that were made during the step, and do not outlast it."""
        for leaf in leaves:
            self._earlier.pop(leaf, None)

    def take(self) -> dict[Tensor, Tensor]:
        """Removes the new gradients, and returns them by leaf."""
        new = {leaf: leaf.grad for leaf in self._earlier if leaf.grad is not None}
        for leaf in new:
            leaf.grad = None
        return new

    def undo(self) -> None:
        for leaf, earlier in self._earlier.items():
            leaf.grad = earlier

    def keep(self, factor: float = 1.0) -> None:
        """Adds `factor` times the new gradients to the earlier ones."""
        if factor != 1 and (new := [leaf.grad for leaf in self._earlier if leaf.grad is not None]):
            private.scale_all(new, factor)
        for leaf, earlier in self._earlier.items():
            if earlier is None:
                continue
            if leaf.grad is None:
                leaf.grad = earlier
            else:
                leaf.grad = leaf.grad + earlier if earlier.is_sparse else earlier.add_(leaf.grad)
