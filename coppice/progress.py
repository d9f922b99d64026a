"""Signs of life from the slow parts of a start."""

import logging
import time

_SECONDS = 10
log = logging.getLogger(__name__)


class Progress:
    """It logs how far the work is, every so often. Work that is soon over logs nothing."""

    def __init__(self, doing: str, total: int) -> None:
        self._doing = doing
        self._total = total
        self._done = 0
        self._logged = time.monotonic()

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if time.monotonic() - self._logged >= _SECONDS:
            self._logged = time.monotonic()
            log.info("%s: %d%%", self._doing, 100 * self._done // max(self._total, 1))


def show_progress() -> None:
    """For a process of Ray's, whose stderr goes to its log file and to the terminal of `coppice serve`."""
    ours = logging.getLogger("coppice")
    ours.addHandler(logging.StreamHandler())
    ours.setLevel(logging.INFO)
    ours.propagate = False
