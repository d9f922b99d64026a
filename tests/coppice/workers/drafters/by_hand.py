"""A drafter's pass worked out by hand, and the workers' own to compare it with."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from coppice import Engine, Request, SamplingParams
from coppice.engine.executor import LocalExecutor

BLOCK = 16
TAPS = {"mask_token_id": 95, "target_layer_ids": [0, 2]}


@torch.no_grad()
def hidden_by_hand(oracle, folder, text, layers):
    """The block after `text`, whose last token is the anchor, with dense attention under an explicit mask."""
    w, length = load_file(folder / "model.safetensors"), len(text) - 1
    taps = TAPS["target_layer_ids"]

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w[f"{name}.weight"]

    def project(x, name):
        return x @ w[f"{name}.weight"].T

    def turn(x, positions):
        angles = (positions[:, None] * 1e4 ** (-torch.arange(8) / 8)).repeat(1, 2)[:, None]
        return x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()

    def convolve(x, source, name, side):
        """DFlash2's; `source` is the sublayer's input."""
        if f"{name}.base_kernel" not in w:
            return x
        changes = project(source, f"{name}.kernel_projection").view(BLOCK, 2, 2, 4).repeat_interleave(16, 3)
        own, previous = (w[f"{name}.base_kernel"][side] + changes[:, side]).unbind(1)
        return own * x + previous * torch.cat([torch.zeros_like(x[:1]), x[:-1]])

    states = oracle(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    context = norm(project(torch.cat([states[tap + 1][0] for tap in taps], -1), "fc"), "hidden_norm")
    x = oracle.get_input_embeddings()(torch.tensor([text[-1]] + [95] * (BLOCK - 1)))
    positions = torch.arange(length + BLOCK)
    for i, (window, causal) in enumerate(layers):
        name, normed = f"layers.{i}.self_attn", norm(x, f"layers.{i}.input_layernorm")
        own = convolve(normed, normed, f"layers.{i}.attention_conv", 0)
        both = torch.cat([context, own])
        q = turn(norm(project(own, f"{name}.q_proj").view(-1, 4, 16), f"{name}.q_norm"), positions[length:])
        k = turn(norm(project(both, f"{name}.k_proj").view(-1, 2, 16), f"{name}.k_norm"), positions).repeat_interleave(
            2, 1
        )
        v = project(both, f"{name}.v_proj").view(-1, 2, 16).repeat_interleave(2, 1)
        mask = torch.tensor(
            [
                [(not causal or j <= p) and (window is None or abs(p - j) <= window - 1) for j in range(length + BLOCK)]
                for p in range(length, length + BLOCK)
            ]
        )
        weights = (torch.einsum("qhd,khd->hqk", q, k) / 4).masked_fill(~mask, -torch.inf).softmax(-1)
        mixed = project(torch.einsum("hqk,khd->qhd", weights, v).flatten(1), f"{name}.o_proj")
        x = x + convolve(mixed, normed, f"layers.{i}.attention_conv", 1)
        normed, name = norm(x, f"layers.{i}.post_attention_layernorm"), f"layers.{i}.mlp"
        own = convolve(normed, normed, f"{name}_conv", 0)
        fed = project(F.silu(project(own, f"{name}.gate_proj")) * project(own, f"{name}.up_proj"), f"{name}.down_proj")
        x = x + convolve(fed, normed, f"{name}_conv", 1)
    return norm(x, "norm")


def run(workers, prompt, count, **sampling):
    engine, text = Engine(workers.target.pair.config, _executor=LocalExecutor(workers)), list(prompt)
    engine.add(Request("a", prompt, SamplingParams(max_tokens=count, **sampling)))
    while engine.busy:
        text += [token for delta in engine.step() for token in delta.token_ids]
    return text
