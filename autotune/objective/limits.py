"""Quality limits: how far a candidate's outputs may be from the reference's."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from autotune.documents import shipped
from autotune.model.facts import ModelFacts
from autotune.objective.errors import Errors

# The search keeps to this share of the limit, so that its best trial also passes on new feeds.
SEARCH_SHARE = 0.8
_CHANNEL_ERROR = 0.5
# Integer kernels round differently from the reference, the baseline's included.
_QUANTIZED_SLACK = 1.5
# Another order of the same arithmetic moves values by a few last bits, not by one.
_ROUNDINGS = 10


@dataclass(frozen=True)
class Limits:
    """The largest relative error, and the largest share of exact values that may differ.

    `losses` holds the largest loss under each of the user's own measures, by label. Where a search
    chooses, the `reach` of the errors is limited too.
    """

    error: float
    mismatches: float
    losses: dict[str, float] = field(default_factory=dict)
    reach: float | None = None

    @classmethod
    def of(cls, quality: str | float, model: ModelFacts, baseline: Errors | None) -> Limits:
        """Resolve `--quality` for a model whose baseline has these errors."""
        presets = shipped("objectives")["quality"]["quality"]
        if not isinstance(quality, str):
            return cls(quality, presets["close"]["mismatches"])
        error = presets[quality]["float16" if model.float16 else "error"]
        if model.quantized and baseline and not baseline.fault:
            error = max(error, min(_QUANTIZED_SLACK * baseline.error, presets["close"]["error"]))
        return cls(error, presets[quality]["mismatches"])

    def for_search(self) -> Limits:
        """Return the tighter limits that trials keep to."""
        losses = {label: allowed * SEARCH_SHARE for label, allowed in self.losses.items()}
        error, mismatches = self.error * SEARCH_SHARE, self.mismatches * SEARCH_SHARE
        return replace(self.with_tail(), error=error, mismatches=mismatches, losses=losses)

    def with_tail(self) -> Limits:
        """Return the limits that the errors' estimated tail has to keep to as well."""
        return replace(self, reach=self.error)

    def violation(self, errors: Errors) -> str:
        """Say how these errors break the limits, or return "" if they do not."""
        if errors.fault:
            return errors.fault
        if errors.error > self.error:
            return f"error {errors.error:.2g} in {errors.error_at} is over {self.error:.2g}"
        if self.reach and errors.reach > self.reach:
            return f"its error varies so much between feeds that it could reach {errors.reach:.2g}"
        if errors.mismatches > self.mismatches:
            return f"{errors.mismatches:.2%} of the values of {errors.mismatches_at} differ"
        if errors.channel_error > _CHANNEL_ERROR:
            return f"{errors.channel_at} has an error of {errors.channel_error:.2g} by itself"
        for label, allowed in self.losses.items():
            if (loss := errors.losses.get(label, 0)) > allowed:
                return f"the {label} is {loss:.3g}, over {allowed:.3g}"
        return ""

    def used(self, errors: Errors) -> float:
        """Return the largest share of any limit that the errors take: the less, the safer."""
        pairs = [(errors.error, self.error), (errors.mismatches, self.mismatches)]
        pairs += [(errors.losses.get(label, 0), allowed) for label, allowed in self.losses.items()]
        return max(loss / allowed for loss, allowed in pairs if allowed)

    def explained(self, errors: Errors, noise: Errors) -> bool:
        """Tell whether errors are no more than the `noise` that rounding alone was seen to make."""
        if errors.fault or noise.fault:
            return bool(noise.fault)
        if errors.mismatches > self.mismatches and not noise.mismatches:
            return False
        channel_over = errors.channel_error > max(_CHANNEL_ERROR, _ROUNDINGS * noise.channel_error)
        return not channel_over and self.used(errors) <= max(1, _ROUNDINGS * self.used(noise))

    def excess(self, errors: Errors) -> float:
        """Return a constraint value for Optuna: above zero exactly when there is a breach."""
        over = self.used(errors) - 1
        if over <= 0 and not self.violation(errors):
            return over
        over = max(over, errors.reach / self.reach - 1 if self.reach else 0)
        return over if over > 0 else 1.0
