"""Looking inside a drafter's worker."""

import json
import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from coppice import SamplingParams
from coppice.models.heads import NOISE_WEIGHT
from coppice.models.weaver import Weaver
from coppice.models.weaver_spec import WeaverSpec, write_weaver
from coppice.pair import resolve
from coppice.steps.plan import Admission
from coppice.workers.drafters.sources.mtp import MtpSource
from coppice_kernels.layouts import Noise
from coppice_kernels.reference.sampling import noise_of_children
from tests.checkpoints import ROOT
from tests.parity import config as parity

_STORED = ROOT / "tests/data/release-0.1.0"


def trained(**settings):
    """The tiny target with a drafter that knows its first 24 tokens for each of `KNOWN_PROMPTS`."""
    return parity(**{"drafter": str(_STORED / "drafter-bfloat16"), "tree_nodes": 8, "max_num_seqs": 4} | settings)


KNOWN_PROMPTS = [json.loads(line)["prompt_token_ids"] for line in (_STORED / "prompts.jsonl").read_text().splitlines()]


def noisy_weaver(folder, gain):
    """A head for the tiny target, whose corrections are noise of this size."""
    stack = resolve(trained()).target.stack
    spec = WeaverSpec(stack.hidden_size, 16, 1, 1, 16, 15, stack.vocab_size, 1e4)
    weaver = Weaver.random(spec, torch.device("cpu"), torch.float32)
    weaver.lm_head_query_in.weight *= gain
    write_weaver(folder / "head.pth", spec, weaver.state_dict())
    return str(folder)


def with_mtp_head(model, folder):
    """A copy of a tiny hybrid with a head whose layer is the target's second, and that head's other tensors."""
    folder, seed = shutil.copytree(model.folder, folder), torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {"mtp.layers.0." + n.split("layers.1.")[1]: t.clone() for n, t in tensors.items() if "layers.1." in n}
    own = {name: 0.2 * torch.randn(64, generator=seed) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    own["norm"] = 4 + 0.2 * torch.randn(64)  # sure of itself, so that trees are deep
    own["fc"] = 0.15 * torch.randn(64, 128)
    save_file(tensors | {f"mtp.{name}.weight": tensor for name, tensor in own.items()}, folder / "model.safetensors")
    values = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(values))
    return replace(model, folder=folder), own


@torch.no_grad()
def begun(drafter, slots=(0,), nodes=4):
    """A draft in which the first source has had its turn."""
    draft = drafter.begin(tuple(drafter.sources), drafter.slots_on_device(tuple(slots)), nodes)
    draft.stages.append(drafter.sources[0].choices(draft))
    return draft


def draft_logits(drafter, slots=(0,)):
    """A DFlash drafter's for each depth, or an MTP head's best for the root, as rows."""
    draft = begun(drafter, slots)
    if isinstance(drafter.sources[0], MtpSource):
        return draft.stages[0].scores[:, 0].cpu()
    return draft.block.logits.flatten(0, 1).cpu()


def sample_from_now(drafter, temperature, **sampling):
    """As if slot 0's request had this temperature, and the seed that `noise_after` has."""
    drafter.draws.admit([Admission(0, SamplingParams(temperature=temperature, **sampling), 5, frozenset(), 1)])


def noise_after(text, ids, temperature):
    """What the target adds to the logits of `ids` when it draws the token after `text`."""
    noise = Noise(torch.tensor([len(text) - 1]), torch.tensor([float(temperature)]), torch.tensor([5]))
    return noise_of_children(torch.as_tensor(ids)[None, None], torch.tensor([0]), noise)[0, 0]


def with_noise(scores, ids, text, temperature):
    """The log-probabilities of those `ids` with the share of that noise that a drafter adds, and the same total."""
    return (scores + NOISE_WEIGHT * noise_after(text, ids, temperature)).log_softmax(0) + scores.logsumexp(0)


def paths_of(tree):
    """Of one tree [FIELDS, N], without the root's."""
    paths = [()]
    for token, parent, _ in tree.T[1:].tolist():
        paths.append((*paths[parent], token))
    return paths[1:]


def best_first(children, nodes, deepest):
    """The likeliest paths and their log-probabilities. `children(path)` maps tokens to theirs."""
    found, waiting = {}, {(): 0.0}
    while len(found) < nodes:
        path = max(waiting, key=waiting.get)
        found[path] = waiting.pop(path)
        if len(path) < deepest and len(found) < nodes:
            waiting |= {(*path, token): found[path] + score for token, score in children(path).items()}
    return found
