"""What a replica is running, for the end of the start-up."""

from collections.abc import Mapping
from typing import Any

import torch

from coppice.devices import choose_dtype
from coppice.link.trial import Link
from coppice.pair import Pair
from coppice.steps.reports import CacheSize
from coppice_kernels.layouts import PAGE_SIZE


def _drafter(pair: Pair, device: torch.device) -> str:
    config = pair.config
    if not pair.speculation.method.drafts:
        return "none"
    if pair.speculation.method.copies_alone:
        return f"none, so drafts are copies from each request's own text; tree_nodes {config.tree_nodes}"
    name = "the model's MTP head" if pair.speculation.method.mtp else config.drafter_source or "the bundled one"
    quantised_to = pair.numerics.drafter_format(device, choose_dtype(config, device))
    if pair.drafter and not pair.drafter.quantisation and quantised_to != "none":
        name += f", in {quantised_to}"
    if pair.drafter and pair.drafter.weaver:
        name += ", with a Weaver head"
    return f"{name}; speculation {config.speculation}, tree_nodes {config.tree_nodes}"


def _format(pair: Pair, device: torch.device) -> str:
    dtype = str(choose_dtype(pair.config, device)).removeprefix("torch.")
    if pair.target.quantisation:
        return f"{pair.target.quantisation.method} weights, computed in {dtype}"
    if pair.config.quantization:
        return f"quantised to {pair.config.quantization} at load, computed in {dtype}"
    return dtype


def summarise(
    pair: Pair, size: CacheSize, whereabouts: Mapping[str, Mapping[str, Any]], link: Link | None = None
) -> str:
    """`whereabouts` has each actor's device, by the actor's name."""
    devices = {
        actor: f"GPU {','.join(place['gpu_ids'])}" if place["device"] == "cuda" else "CPU"
        for actor, place in whereabouts.items()
    }
    on_gpu = any(place["device"] == "cuda" for place in whereabouts.values())
    device = torch.device("cuda" if on_gpu else "cpu")
    lines = {
        "model": pair.config.model_source,
        "devices": ", ".join(f"{actor} on {where}" for actor, where in devices.items()),
        "drafter": _drafter(pair, device),
        "format": _format(pair, device),
        "context": f"{size.max_model_len:,} tokens; the cache holds {size.pages * PAGE_SIZE:,} for all requests",
    }
    if pair.config.kv_cache_dtype == "int8":
        lines["context"] += ", in int8"
    if pair.config.exact:
        lines["format"] += "; exact"
    if link:
        lines["link"] = str(link)
    return "\n".join(f"  {name:<9}{text}" for name, text in lines.items())
