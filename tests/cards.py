"""The 27B and the card that it is sized for."""

from coppice.doctor.findings import GIB
from tests.checkpoints import PRESETS

A6000 = int(47.4 * GIB)
THE_27B = {"model": str(PRESETS / "qwen3.6-27b"), "drafter": str(PRESETS / "qwen3.6-27b-dflash")}
