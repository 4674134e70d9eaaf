"""The first compiled or replayed step against an eager one.

Correct bfloat16 gradients can be a quarter apart, so no fixed limit would do. The limit comes from
a second eager pass, whose weights and points are moved by about their rounding error.
"""

import statistics
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from strumamba_dist.model.acceleration import Tensors, eagerly
from strumamba_dist.model.checks import MismatchError, PassRecord
from strumamba_dist.train.gradients import FlatParameters, GradientPass
from strumamba_dist.train.memory import reset_peak_memory

# A result may be off by this many times what rounding does to it, plus a share of its norm.
_ROUNDINGS = 4
_SHARE_OF_LOSSES, _SHARE_OF_GRADIENT = 0.01, 0.05
# A gradient that should be zero is all rounding, so each also gets a share of the whole's norm.
_SHARE_OF_WHOLE = 1e-4
# Rounding can tip a tie in sampling, and so change a cloud's patches. A fault shows in every draw.
_DRAWS = 3
_LOSSES = "losses"

Pass = Callable[[Tensors], Tensor]
Results = dict[str, Tensor]


class CheckedPass:
    """Calls `fast`, once it has agreed with `plain` run eagerly. It waits for no other rank."""

    def __init__(
        self,
        fast: Pass,
        plain: GradientPass,
        groups: Sequence[FlatParameters],
        *,
        bf16: bool,
        compiled: bool,
        subject: object,
    ) -> None:
        """`subject` is all else that decides which code runs."""
        self._fast, self._plain, self._groups = fast, plain, groups
        self._rounding = torch.finfo(torch.bfloat16 if bf16 else torch.float32).eps / 4
        self._compiled, self._replayed = compiled, fast is not plain
        self._subject = subject, bf16, compiled, self._replayed
        self._is_due = compiled or self._replayed

    def __call__(self, batch: Tensors) -> Tensor:
        if self._is_due:
            self._is_due = False
            self._check_once(batch)
        return self._fast(batch)

    def _check_once(self, batch: Tensors) -> None:
        device = self._groups[0].values.device
        record = PassRecord(device, self._subject, [tensor.shape for tensor in batch.values()])
        if record.passed:
            return
        try:
            if self._check(batch):
                record.mark_passed()
            else:
                self._is_due = True
        except _NoRoomError:
            warnings.warn(
                "The first step is not checked: an eager one does not fit in the GPU's memory.",
                stacklevel=1,
            )
        if device.type == "cuda":
            reset_peak_memory(device)

    def _check(self, batch: Tensors) -> bool:
        """False if the batch can tell nothing, since the eager results are not finite."""
        for draw in range(_DRAWS):
            drawn = {**batch, "seeds": batch["seeds"] ^ draw}
            want, nudged = self._eager_results(drawn)
            if not all(t.isfinite().all() for t in (*want.values(), *nudged.values())):
                return False
            if self._replayed and not draw:
                # Captured on another batch, a graph that ignores its new input is caught.
                other = {name: tensor.roll(1, 0) for name, tensor in batch.items()}
                self._fast(other | {"seeds": ~batch["seeds"] & 0xFFFFFFFF})
            if not (problem := _worst_gap(self._results(self._fast, drawn), want, nudged)):
                return True
        culprit, way_out = "compiled", "compile=false"
        if not self._compiled or (
            self._replayed and not _worst_gap(self._results(self._plain, drawn), want, nudged)
        ):
            culprit, way_out = "replayed", "cuda_graphs=false"
        raise MismatchError(
            f"the first {culprit} step differs from an eager one: {problem}\n"
            f"{way_out} trains without it."
        )

    def _eager_results(self, batch: Tensors) -> tuple[Results, Results]:
        """As they are, and with the weights and points nudged."""
        originals = [group.values.clone() for group in self._groups]
        try:
            with eagerly():
                exact = self._results(self._plain, batch)
                for group in self._groups:
                    group.values.copy_(_nudged(group.values, self._rounding))
                points = _nudged(batch["points"], 0)
                return exact, self._results(self._plain, {**batch, "points": points})
        except torch.OutOfMemoryError:
            raise _NoRoomError from None
        finally:
            for group, original in zip(self._groups, originals, strict=True):
                group.values.copy_(original)

    def _results(self, run: Pass, batch: Tensors) -> Results:
        """On the host: the samples' losses, and each parameter's gradient."""
        for group in self._groups:
            group.gradients.zero_()
        rows = run(batch)
        results = {_LOSSES: rows[self._plain.metric_names.index("loss")].to("cpu", copy=True)}
        for group in self._groups:
            gradients = group.split(group.gradients.to("cpu", copy=True))
            results |= {f"gradient of {name}": value for name, value in gradients.items()}
        return results


class _NoRoomError(Exception):
    """Unlike running out of memory in the job's own step, this does not end the job."""


def _nudged(values: Tensor, share: float) -> Tensor:
    """Each value moved up or down by `share` of itself, or at least by float32's last bit."""
    generator = torch.Generator(values.device).manual_seed(0)
    signs = torch.empty_like(values).bernoulli_(generator=generator).mul_(2).sub_(1)
    return values.addcmul(values, signs, value=max(share, torch.finfo(torch.float32).eps))


def _worst_gap(got: Results, want: Results, nudged: Results) -> str | None:
    """Describe the result that is furthest past its limit, if any is."""
    norms = {name: tensor.norm().item() for name, tensor in want.items()}
    whole = sum(norm**2 for name, norm in norms.items() if name != _LOSSES) ** 0.5
    moved = {name: (nudged[name] - tensor).norm().item() for name, tensor in want.items()}
    # One nudge can leave a small tensor almost alone by chance.
    typical = statistics.median(moved[name] / (norm or 1) for name, norm in norms.items())
    worst, description = 1.0, None
    for name, norm in norms.items():
        if name == _LOSSES:
            limit = _ROUNDINGS * moved[name] + _SHARE_OF_LOSSES * norm + 1e-30
        else:
            limit = _ROUNDINGS * max(moved[name], typical * norm) + 1e-30
            limit += _SHARE_OF_GRADIENT * norm + _SHARE_OF_WHOLE * whole
        gap = (got[name] - want[name]).norm().nan_to_num(torch.inf, torch.inf).item()
        if gap / limit > worst:
            worst = gap / limit
            description = f"in the {name}, by {gap:.2g} where rounding explains {limit:.2g}"
    return description
