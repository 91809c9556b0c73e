"""A user's loss function, whatever form it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from .._engine import RefusedError
from .core.batch import Batch
from .core.terms import Mean, Terms
from .micro_batching.micro_batches import DivergedError

Term = Mean | Tensor
LossFunction = Callable[..., Term | Mapping[str, Term]]

PLAIN_LOSS = "the loss is a plain tensor that needs the whole batch; return anybatch.Mean(total, count) instead"
_ONLY_TERM = "loss"


class UserLoss:
    def __init__(self, model: nn.Module, function: LossFunction) -> None:
        if type(function).__module__ == nn.CrossEntropyLoss.__module__:
            raise RefusedError(
                f"loss_fn is called as loss_fn(model, *batch), which {type(function).__name__} cannot be; pass a "
                "function that runs the model and returns anybatch.Mean(summed loss, count)"
            )
        self._model, self.function = model, function
        self._returns_dict = False
        self.has_been_plain = False

    def terms(self, batch: Batch, images: Sequence[int], is_cut: bool = False) -> Terms:
        args, kwargs = batch.take(images)
        return self.as_terms(self.function(self._model, *args, **kwargs), is_cut)

    def obstacles(self) -> dict[bool, str]:
        """As the executor's: why the loss cannot run per micro-batch."""
        return {False: PLAIN_LOSS} if self.has_been_plain else {}

    def as_terms(self, result: Term | Mapping[str, Term], is_cut: bool) -> Terms:
        self._returns_dict = isinstance(result, Mapping)
        terms = {}
        for name, term in (result if isinstance(result, Mapping) else {_ONLY_TERM: result}).items():
            total = term.total if isinstance(term, Mean) else term
            if not isinstance(total, Tensor) or total.numel() != 1:
                found = f"has shape {tuple(total.shape)}" if isinstance(total, Tensor) else f"is {total!r:.40}"
                raise RefusedError(f"the term `{name}` {found}; return one number as a tensor, or a Mean of one")
            if isinstance(term, Mean):
                terms[name] = term
            else:
                self.has_been_plain = True
                if is_cut:
                    raise DivergedError(PLAIN_LOSS)
                terms[name] = Mean(term, 1)
        if not terms:
            raise RefusedError("the loss function returned an empty dict; return at least one term")
        return terms

    def in_own_form(self, values: dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
        # A rank without images may never have called the function.
        return values if self._returns_dict or list(values) != [_ONLY_TERM] else values[_ONLY_TERM]
