"""Held-out results as training goes on: which step is the best, when to stop, and a plot."""

from dataclasses import dataclass, field

_PLOT_ROWS = 20
_PLOT_WIDTH = 50


@dataclass
class History:
    # By step, rising, where step 0 is the start: tokens a round, and the loss, which breaks their ties.
    results: dict[int, tuple[float, float]] = field(default_factory=dict)

    def _merit(self, step: int) -> tuple[float, float]:
        tokens, loss = self.results[step]
        return tokens, -loss

    @property
    def best_step(self) -> int | None:
        """Among trained steps. Whether it beats the start is for a real engine to say."""
        return max((step for step in self.results if step), key=self._merit, default=None)

    def has_stalled(self, patience: int) -> bool:
        """A long run gains slowly, so it is also given as many steps again as its last gain took."""
        last_gain = max(self.results, key=self._merit, default=0)
        return max(self.results, default=0) - last_gain >= max(patience, last_gain)

    def plot(self) -> str:
        """A bar for each step, or for evenly spaced ones and the best. Bars start at 1, which is plain decoding."""
        steps = list(self.results)
        shown = {*steps[:: -(-len(steps) // _PLOT_ROWS)], steps[-1], self.best_step or 0}
        scale = _PLOT_WIDTH / (max(self.results.values())[0] - 1 or 1)
        lines = ["  step  held-out tokens a round, as a chain"]
        for step in sorted(shown):
            tokens, _ = self.results[step]
            mark = " <- best" if step == self.best_step else ""
            lines.append(f"{step:>6}  {tokens:5.2f} {'#' * round((tokens - 1) * scale)}{mark}")
        return "\n".join(lines)
