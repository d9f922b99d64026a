"""The settings behind the flags, `cluster.yaml`'s `args` and the Python API."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from .errors import ConfigError
from .settings import AMOUNT, FRACTION, LENGTH, OBJECT, POSITIVE, SWITCH, TEXT, TEXTS, Settings, one_of, setting, whole
from .weights.hub import at_revision

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_NODES = 256
KEY_VARIABLES = ("COPPICE_API_KEY", "VLLM_API_KEY")
_DTYPES = one_of("auto", "bfloat16", "float16", "float32").with_synonyms(half="float16", float="float32")
_CACHE_DTYPES = one_of("auto", "int8").with_synonyms(fp8="int8", fp8_e4m3="int8", fp8_e5m2="int8")
log = logging.getLogger(__name__)


def _one_or_several(value: Any) -> Any:
    words = TEXTS.tidy(value)
    return words[0] if isinstance(words, tuple) and len(words) == 1 else words


_KEYS = replace(TEXTS, tidy=_one_or_several, allows=lambda value: TEXT.allows(value) or TEXTS.allows(value))


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    model: str = setting(DEFAULT_MODEL, TEXT, "the target: a hub id or a folder")
    drafter: str | None = setting(None, TEXT, "a DFlash drafter's hub id or folder; the default model's is bundled")
    revision: str | None = setting(None, TEXT, "the model's branch, tag or commit on the hub")
    drafter_revision: str | None = setting(None, TEXT, "the drafter's")
    drafter_head: str | None = setting(None, TEXT, "a Weaver head for the drafter: a hub id, or a folder with one .pth")
    drafter_head_revision: str | None = setting(None, TEXT, "that head's branch, tag or commit on the hub")
    drafter_window: int | None = setting(None, whole(2), "the most tokens that any of the drafter's layers looks back")
    tokenizer: str | None = setting(
        None, TEXT, "a hub id or folder with the tokenizer and chat template, if not the model's"
    )
    hf_overrides: Mapping[str, Any] | None = setting(None, OBJECT, "changes to the model's config.json, such as YaRN")
    speculation: str = setting(
        "tree",
        one_of("off", "chain", "tree", "mtp", "both", "copy"),
        "what a round verifies; with no drafter, mtp (the model's own head) or else copy; both is tree with mtp's help",
    )
    tree_nodes: int | str = setting(
        "auto",
        whole(1, MOST_NODES).or_word("auto"),
        "nodes a round, the anchor included; auto follows load and acceptance",
    )
    copy_drafts: bool | None = setting(
        None, SWITCH, "add branches copied from the request's own context to each tree; by default with tree_nodes auto"
    )
    learn: bool | None = setting(
        None, SWITCH, "learn a head from the traffic while idle; by default in a server whose drafter has none"
    )
    learned_dir: str | None = setting(None, TEXT, "a folder that keeps the drafter with its learnt head")
    learn_store_gb: float | str = setting(
        "auto", POSITIVE.or_word("auto"), "GiB of host memory for the rounds to learn from; auto is up to 2"
    )
    dtype: str = setting("auto", _DTYPES, "auto is bfloat16 on a GPU and float32 on CPU")
    quantization: str | None = setting(None, one_of("fp8"), "quantise an unquantised target and drafter as they load")
    drafter_quantization: str | None = setting(
        None,
        one_of("int4", "int8", "fp8", "none"),
        "by default as quantization, or on a GPU int4 unless that costs tokens",
    )
    pack_weights: bool = setting(True, SWITCH, "on a GPU, hold bfloat16 weights in 12 bits each, with no loss")
    kv_cache_dtype: str = setting(
        "auto", _CACHE_DTYPES, "int8 fits nearly twice the tokens, and changes the output a little; fp8 means int8"
    )
    exact: bool = setting(False, SWITCH, "the same bits with any speculation and any load, for a little speed")
    device: str = setting("auto", one_of("auto", "cuda", "cpu"), "auto takes a GPU where there is one")
    load_format: str = setting(
        "auto", one_of("auto", "safetensors", "dummy"), "dummy makes random weights from config.json"
    )
    forced_path: int | None = setting(None, whole(1), "for timing with load_format dummy: tokens that each round gives")
    language_model_only: bool = setting(False, SWITCH, "leave the vision tower unloaded, and serve text alone")
    max_image_tokens: int = setting(4096, whole(4, 65536), "the most tokens for one image; a larger one is scaled down")
    tensor_parallel_size: int = setting(
        1, whole(1, 64), "GPUs that share the target; if it is not given, a server takes as many as it needs"
    )
    link: str = setting(
        "auto", one_of("auto", "peer", "host", "nccl"), "how the ranks add up their results; auto tries each way"
    )
    placement: str = setting(
        "split", one_of("split", "fused"), "when serving: a drafter actor, or the drafter in the target's"
    )
    drafter_gpu: str = setting(
        "spare", one_of("spare", "shared"), "spare gives a drafter actor a GPU that the ranks leave over"
    )
    transport: str = setting(
        "refs", one_of("refs", "staged"), "when serving: object refs, or the same through host memory even on one GPU"
    )
    max_model_len: int | None = setting(None, LENGTH, "prompt plus output; by default the model's limit, or what fits")
    max_num_seqs: int = setting(16, whole(1, 4096), "requests decoded at once")
    max_num_batched_tokens: int = setting(4096, whole(1, 65536).with_short_forms(), "prompt tokens in one prefill step")
    gpu_memory_utilization: float = setting(0.9, FRACTION, "the share of each GPU's memory that may be in use")
    num_gpu_blocks_override: int | None = setting(None, whole(1), "cache pages of 64 tokens, instead of what fits")
    enable_prefix_caching: bool = setting(True, SWITCH, "reuse what earlier requests computed for the same prefix")
    prefix_snapshots: int = setting(8, whole(1, 4096), "recurrent states that a hybrid's prefix cache keeps")
    host_cache_gb: float | str = setting(
        "auto", AMOUNT.or_word("auto"), "GiB of host memory for the prefix cache; auto is up to half of the container's"
    )
    disk_cache_dir: str | None = setting(None, TEXT, "a folder in which the prefix cache outlives the server")
    disk_cache_gb: float = setting(100, POSITIVE, "GiB that the prefix cache may take in disk_cache_dir")
    check_kernels: bool = setting(True, SWITCH, "when serving: check the kernels at a first start on a kind of GPU")
    step_timeout: float = setting(
        300, POSITIVE, "seconds after which actors that have not finished a step count as hung"
    )

    @property
    def model_source(self) -> str:
        """The model with its revision. Whatever opens the model's files takes this, and not `model`."""
        return at_revision(self.model, self.revision)

    @property
    def tokenizer_source(self) -> str:
        return self.tokenizer or self.model_source

    @property
    def own_template(self) -> str | None:
        """The chat template to use in place of the model's. Only a server's settings can have one."""
        return None

    def without_speculation(self) -> Self:
        return replace(self, speculation="off", learn=None, learned_dir=None)

    @property
    def disk_cache_folder(self) -> Path | None:
        """Each user has a folder of their own, which no other can list."""
        if not (self.disk_cache_dir and self.enable_prefix_caching):
            return None
        return Path(self.disk_cache_dir).expanduser() / f"user-{os.geteuid()}"

    @property
    def has_drafter_actor(self) -> bool:
        return self.placement == "split" and self.speculation != "off"

    def drafter_has_own_gpu(self, node_gpus: int) -> bool:
        return self.has_drafter_actor and self.drafter_gpu == "spare" and node_gpus > self.tensor_parallel_size

    @property
    def drafter_source(self) -> str | None:
        return self.drafter and at_revision(self.drafter, self.drafter_revision)

    @property
    def drafter_head_source(self) -> str | None:
        return self.drafter_head and at_revision(self.drafter_head, self.drafter_head_revision)


def _migrated(values: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config's `args`, without what only release 0.1 had. Neither setting changed what is served."""
    kept = {}
    for key, value in values.items():
        if key in ("alternate_groups", "alternate-groups") or (key, value) == ("transport", "compiled"):
            log.warning("`%s: %s` no longer does anything; remove it from the config", key, value)
        else:
            kept[key] = value
    return kept


@dataclass(frozen=True, kw_only=True)
class ServerConfig(EngineConfig):
    served_model_name: str | None = setting(
        None,
        replace(TEXT, several=True),
        "the model's name in the API, then any aliases; by default the value of model",
    )
    served_model_aliases: tuple[str, ...] | None = setting(None, TEXTS, "other names that clients may ask for")
    accept_any_model: bool = setting(False, SWITCH, "answer whatever model a client names, as Claude Code needs")
    chat_template: str | None = setting(
        None, TEXT, "a Jinja template, or a file holding one, to use instead of the model's"
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, OBJECT, "template variables, such as enable_thinking, for requests that do not set them"
    )
    allow_control_tokens: bool = setting(
        False, SWITCH, "encode a control token's text in a message, such as <|im_start|>, as that token"
    )
    override_generation_config: Mapping[str, Any] | None = setting(
        None, OBJECT, "sampling defaults, in place of those in the model's generation_config.json"
    )
    api_key: str | tuple[str, ...] | None = setting(
        None, _KEYS, "the bearer tokens that clients may send, each with its own cache; by default $COPPICE_API_KEY"
    )
    allow_open_access: bool = setting(False, SWITCH, "let a config file serve beyond loopback with no api_key")
    allowed_origins: tuple[str, ...] | None = setting(None, TEXTS, "web origins whose pages may call the API, or *")
    allowed_media_domains: tuple[str, ...] | None = setting(
        None, TEXTS, "hosts that images may be fetched from; by default only data: URLs are taken"
    )
    max_open_requests: int = setting(
        1024, whole(1, 2048), "running and waiting requests, beyond which the reply is 429"
    )
    recovery_timeout: float = setting(300, POSITIVE, "seconds that a request whose replica died waits for another")
    log_conversations: str | None = setting(
        None, TEXT, "a file to which prompts and finished answers are appended, for `coppice train --conversations`"
    )

    def __post_init__(self) -> None:
        names: Any = self.served_model_name
        if isinstance(names, list | tuple) and names:
            aliases = [*names[1:], *(TEXTS.tidy(self.served_model_aliases) or ())]
            object.__setattr__(self, "served_model_name", names[0])
            object.__setattr__(self, "served_model_aliases", aliases or None)
        super().__post_init__()
        for origin in self.allowed_origins or ():
            if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s,*]+", origin):
                raise ConfigError(f"allowed_origins holds {origin!r}; give * or an origin such as http://host:3000")
        for domain in self.allowed_media_domains or ():
            if not re.fullmatch(r"[A-Za-z0-9_.-]+", domain):
                raise ConfigError(f"allowed_media_domains holds {domain!r}; give a host's name, as images.example.com")

    @property
    def own_template(self) -> str | None:
        return self.chat_template

    @property
    def api_keys(self) -> tuple[str, ...]:
        return (self.api_key,) if isinstance(self.api_key, str) else self.api_key or ()

    def with_key_from(self, environment: Mapping[str, str]) -> Self:
        """A key in the settings comes first."""
        keys = [self.api_key, *map(environment.get, KEY_VARIABLES)]
        return replace(self, api_key=next(filter(None, keys), None))

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        config = super().from_mapping(_migrated(values))
        if (path := config.log_conversations) and not os.path.isabs(path):  # Ray's home is removed when it stops
            raise ConfigError(f"log_conversations is {path}; give an absolute path on the head node")
        for name in ("disk_cache_dir", "learned_dir"):
            if (path := getattr(config, name)) and not os.path.isabs(path):
                raise ConfigError(f"{name} is {path}; give an absolute path, which each replica's node will use")
        for key in config.api_keys:
            if re.fullmatch(r"\$\{\w+\}", key):
                raise ConfigError(f"api_key is {key}, which YAML does not expand; set {KEY_VARIABLES[0]} instead")
        return config
