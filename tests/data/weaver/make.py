"""Write a random Weaver head in the layout that the installed lalamo reads, and lalamo's scores for a tree's nodes."""

import sys
from importlib.metadata import version
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from lalamo.model_import.loaders.weaver_loader import load_weaver
from lalamo.module import Keychain
from lalamo.utils.sharding import ShardingConfig

HIDDEN, WIDTH, MLP, LAYERS, HEADS, DEPTHS, CANDIDATES, VOCABULARY = 64, 32, 48, 2, 2, 15, 24, 96
PARENTS = [0, 0, 0, 1, 1, 2, 3, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]  # one branch reaches the last depth
rotary = tuple(map(int, version("lalamo").split("."))) >= (0, 15)
folder = Path(__file__).parent / ("rotary" if rotary else "learnt")
torch.manual_seed(0)


def random(*shape, scale=1.0, mean=0.0):
    return (mean + scale * torch.randn(shape)).bfloat16()


norms = {"embed_norm": HIDDEN, "output_norm": HIDDEN, "out_norm": WIDTH}
biased = {"token_in": (WIDTH, HIDDEN), "proposal_in": (WIDTH, HIDDEN)}
plain = {"lm_head_query_in": (HIDDEN, WIDTH)}
for block in (f"blocks.{layer}" for layer in range(LAYERS)):
    norms |= {f"{block}.norm_attn": WIDTH, f"{block}.norm_mlp": WIDTH}
    plain[f"{block}.o_proj"] = (WIDTH, WIDTH)
    if rotary:
        plain[f"{block}.qkv_proj"] = (3 * WIDTH, WIDTH)
        biased |= {f"{block}.gate_up_proj": (2 * MLP, WIDTH), f"{block}.down_proj": (WIDTH, MLP)}
    else:
        plain |= {f"{block}.{x}_proj": (WIDTH, WIDTH) for x in "qkv"}
        biased |= {f"{block}.fc1": (MLP, WIDTH), f"{block}.fc2": (WIDTH, MLP)}
tensors = {f"{name}.weight": random(size, scale=0.3, mean=1) for name, size in norms.items()}
tensors |= {f"{name}.bias": random(size, scale=0.3) for name, size in norms.items()}
tensors |= {f"{name}.weight": random(*shape, scale=1.5 / shape[1] ** 0.5) for name, shape in (biased | plain).items()}
tensors |= {f"{name}.bias": random(shape[0], scale=0.3) for name, shape in biased.items()}
config = {"d_model": HIDDEN, "d_embed": HIDDEN, "d_rank": WIDTH, "num_layers": LAYERS, "num_heads": HEADS}
config |= {"mlp_dim": MLP, "K": DEPTHS, "candidate_pool_size": CANDIDATES}
if rotary:
    config["rope_base"] = 500.0
else:
    tensors["pos_emb"] = random(DEPTHS, WIDTH)
folder.mkdir(exist_ok=True)
metadata = {"speculator_kind": "dflash_tfm_weaver"}
torch.save({"config": config, "state_dict": tensors, "metadata": metadata}, folder / "weaver.pth")

inputs = {
    "embedding": random(VOCABULARY, HIDDEN),
    "head": random(VOCABULARY, HIDDEN, scale=0.1),
    "last": random(1, HIDDEN, scale=3),
    "block": random(1, DEPTHS, HIDDEN),
}
inputs = {name: tensor.float().numpy() for name, tensor in inputs.items()}
tokens = torch.randint(VOCABULARY, (len(PARENTS),)).numpy()
logits = inputs["block"][0] @ inputs["head"].T
candidates = np.argsort(-logits)[:, :CANDIDATES]

sharding = ShardingConfig.replicated()


def put(values):
    array = jnp.asarray(values)
    return jax.device_put(array, sharding.make_sharding((None,) * array.ndim))


weaver = load_weaver(folder / "weaver.pth", sharding, jnp.float32)
keychain = Keychain.init(0, sharding_config=sharding)
prefix = weaver.prompt_prefix(put(inputs["last"]), put(inputs["block"]), keychain=keychain)
paths, kept, scores = [], [], []
for node, parent in enumerate(PARENTS):
    ancestors = paths[parent] if node else []
    depth = len(ancestors)
    kv = np.zeros((2, LAYERS, 1, DEPTHS, HEADS, WIDTH // HEADS), np.float32)
    for place, ancestor in enumerate(ancestors):
        kv[:, :, :, place] = kept[ancestor]
    scored, *own = weaver.step(
        put(inputs["head"]),
        put(inputs["embedding"]),
        put(tokens[node : node + 1]),
        put(candidates[depth][None]),
        put(logits[depth, candidates[depth]][None]),
        prefix.keys,
        prefix.values,
        put([depth]),
        put(kv[0]),
        put(kv[1]),
        put(np.arange(DEPTHS)[None] < depth),
        keychain=keychain,
    )
    paths.append([*ancestors, node])
    kept.append(np.stack(own))
    scores.append(np.asarray(scored[0]))
depths = [len(path) - 1 for path in paths]
tree = np.array([tokens, PARENTS, depths], np.int32)
np.savez_compressed(folder / "scores.npz", **inputs, tree=tree, candidates=candidates, scores=np.stack(scores))
print(f"wrote {folder} with lalamo {version('lalamo')}", file=sys.stderr)
