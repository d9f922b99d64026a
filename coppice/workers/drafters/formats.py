"""Whether int4 costs a drafter tokens. That is measured on a pair's first start, and remembered for the next."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from coppice_kernels import ops_for
from coppice_kernels.layouts import CURSOR, PAGE_SIZE, PLACE, History, pages_for

from ...devices import choose_dtype, drafter_dtype, upload, upload_together
from ...pair import Pair
from ...remembered import remembered
from ...steps.reports import CacheSize
from ...weights.tensor_files import weight_files
from ..learning.folder import fingerprint
from ..sample_answers import ANSWER_TOKENS, SampleAnswer
from ..shapes import Shapes
from .audit import accepted_drafts
from .draws import Draws
from .sources.source import Draft, Setting
from .sources.table import first_source

_MOST_LOSS = 0.02
_NODES = 32
Tokens = dict[str, float] | None  # of a round, in each format; None if there was no room to find out
log = logging.getLogger(__name__)


def in_format(pair: Pair, format: str) -> Pair:
    return pair.with_config(replace(pair.config, drafter_quantization=format))


def needs_int8(pair: Pair, device: torch.device, measure: Callable[[], Tokens]) -> bool:
    """Only real weights that get int4 from us, and by default, are measured."""
    method = pair.speculation.method
    dtype = drafter_dtype(choose_dtype(pair.config, device))
    has_weights = (method.dflash or method.mtp) and pair.config.load_format != "dummy"
    is_default = pair.numerics.drafter_quantization is None and pair.numerics.drafter_format(device, dtype) == "int4"
    if not (has_weights and is_default) or (pair.drafter and pair.drafter.quantisation):
        return False

    # Releases are replaced under their names, so they are known by their files.
    folders = map(pair.folder, ("model",) if method.mtp else ("model", "drafter"))
    files = [file for folder in folders for file in (folder / "config.json", *weight_files(folder))]
    tokens = remembered("drafter-format", fingerprint(files), measure)
    if tokens is None:
        log.warning("there was no room to compare the int4 drafter with the exact one, so what it loses is not known")
        return False
    loses = tokens["int4"] < (1 - _MOST_LOSS) * tokens["none"]
    log.log(
        logging.WARNING if loses else logging.INFO,
        "the drafter gets %.2f tokens a round in int4 and %.2f unquantised, so it runs in %s",
        tokens["int4"],
        tokens["none"],
        "int8" if loses else "int4",
    )
    return loses


def compare_formats(setting: Setting, answers: Sequence[SampleAnswer]) -> Tokens:
    """Both go through the same cheap head, which int8 would keep."""
    try:
        return {format: _tokens_per_round(setting, format, answers) for format in ("none", "int4")}
    except torch.OutOfMemoryError:
        return None


@torch.no_grad()
def _tokens_per_round(setting: Setting, format: str, answers: Sequence[SampleAnswer]) -> float:
    """The mean for the first source's own trees, from each anchor that has a whole block of the answer after it."""
    device = setting.device
    ops = ops_for(device)
    count = len(answers)
    config = replace(setting.pair.config, drafter_quantization=format, max_num_seqs=count, enable_prefix_caching=False)
    nodes = _NODES if setting.branches else setting.spec.depths + 1
    shapes = Shapes({nodes: (count,)}, (nodes,), ())
    source = first_source(setting._replace(pair=setting.pair.with_config(config), shapes=shapes))
    each = pages_for(max(len(answer.text) for answer in answers))
    source.allocate(CacheSize(count * each, each * PAGE_SIZE))
    pages, slots = upload_together(device, np.arange(count * each).reshape(count, each), np.arange(count))

    greedy = Draws(count, device)
    tokens = []
    absorbed = [0] * count
    for ahead in range(ANSWER_TOKENS, setting.spec.depths, -1):
        lengths = [len(answer.text) - ahead for answer in answers]
        source.absorb(ops, pages, *_rows(answers, absorbed, lengths, each, setting))
        absorbed = lengths
        ends = np.zeros((count, CURSOR.FIELDS), np.int32)
        ends[:, CURSOR.LENGTH_AND_ANCHOR] = [(n, answer.text[n]) for n, answer in zip(lengths, answers, strict=True)]
        cursor, *own = upload_together(device, ends, ends[:, CURSOR.LENGTH], ends[:, CURSOR.ANCHOR])
        draft = Draft(ops, cursor, History(slots[:0], pages, slots, *own), greedy, nodes, setting.spec.depths, [source])
        trees = ops.build_tree(*source.choices(draft), nodes).tolist()
        tokens += [
            1 + accepted_drafts(tree, answer.text[1 - ahead :]) for tree, answer in zip(trees, answers, strict=True)
        ]
    return sum(tokens) / len(tokens)


def _rows(
    answers: Sequence[SampleAnswer], starts: list[int], ends: list[int], pages_each: int, setting: Setting
) -> tuple[Tensor, Tensor]:
    """The places and tapped states of each answer's rows in this range."""
    places = []
    for slot, (answer, start, end) in enumerate(zip(answers, starts, ends, strict=True)):
        own = np.zeros((PLACE.FIELDS, end - start), np.int32)
        own[PLACE.POSITION] = np.arange(start, end)
        own[PLACE.LOCATION] = own[PLACE.POSITION] + slot * pages_each * PAGE_SIZE
        own[PLACE.SLOT] = slot
        own[PLACE.LENGTH] = end
        own[PLACE.TOKEN] = answer.text[start:end]
        places.append(own)
    tapped = torch.cat([answer.tapped[start:end] for answer, start, end in zip(answers, starts, ends, strict=True)])
    (on_device,) = upload_together(setting.device, np.concatenate(places, axis=1))
    return on_device, upload(setting.device, tapped)
