"""Command lines written for vLLM and SGLang."""

import logging
import shlex
from dataclasses import fields

import pytest

from coppice import ConfigError
from coppice.bench.compare import flags_for
from coppice.cli import main, parse, their_flags
from coppice.cli.carry_over import translate
from coppice.cli.serve import read_config
from coppice.config import KEY_VARIABLES, ServerConfig
from tests.checkpoints import ROOT

OURS = {"--host", "--port", *(f"--{item.name.replace('_', '-')}" for item in fields(ServerConfig))}


@pytest.fixture(autouse=True)
def no_key(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "coppice")
    for variable in KEY_VARIABLES:
        monkeypatch.delenv(variable, raising=False)


def served(line):
    return read_config(parse(["serve", *shlex.split(line)]))


def test_the_flags_of_a_dflash_launch_on_vllm(caplog):
    line = """Qwen/M --speculative-config '{"method": "dflash", "model": "z-lab/D", "num_speculative_tokens": 15}'
        --attention-backend flash_attn --max-num-batched-tokens 32768"""
    assert served(line) == ServerConfig(model="Qwen/M", drafter="z-lab/D", max_num_batched_tokens=32768)
    assert all(name in caplog.text for name in ("--attention-backend", "--tree-nodes", "max_num_batched_tokens"))


def test_the_flags_of_a_dflash_launch_on_sglang(caplog):
    line = """--model-path Qwen/M --speculative-algorithm DFLASH --speculative-draft-model-path z-lab/D
        --speculative-num-draft-tokens 16 --tp-size 1 --attention-backend trtllm_mha --mem-fraction-static 0.75
        --speculative-draft-attention-backend fa4 --mamba-scheduler-strategy extra_buffer --trust-remote-code"""
    assert served(line) == ServerConfig(model="Qwen/M", drafter="z-lab/D")
    assert "--gpu-memory-utilization" in caplog.text and "--trust-remote-code is not needed" in caplog.text


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--tp 2 --dtype half", {"tensor_parallel_size": 2, "dtype": "float16"}),
        ("-tp=2 --max_model_len 32K", {"tensor_parallel_size": 2, "max_model_len": 32768}),
        ("--max-model-len auto --max-num-batched-tokens 8K", {"max_num_batched_tokens": 8192}),
        ("--max-model-len -1 -pp 1 --kv-cache-dtype auto", {}),
        ("--trust-remote-code a/b_c --tool-call-parser=qwen3_coder -q awq_marlin", {"model": "a/b_c"}),
        ("--quantization fp8 --api-key=a_b.c=", {"quantization": "fp8", "api_key": "a_b.c="}),
        ("""--speculative-config '{"method": "qwen3_next_mtp"}'""", {"speculation": "mtp"}),
        ("--speculative-config.method dflash --speculative-config.model=a/b", {"drafter": "a/b"}),
        ("--kv-offloading-size 40 --cuda-graph-max-bs 8 -O3 -cc.mode=3", {"host_cache_gb": 40}),
        ("--hicache-size 0 --enable-deterministic-inference --nnodes 1 --no-enable-lora", {"exact": True}),
        ("--cuda-graph-bs 1 2 4 --no-enforce-eager --sleep-on-idle a/b --seed -1", {"model": "a/b"}),
        ("--mem-frac 0.8 --context-len 99 --trust-remote a/b", {"max_model_len": 99, "model": "a/b"}),
        ("--speculative-algorithm EAGLE --speculative-num-steps 3", {"speculation": "mtp"}),
        ("""-sc '{"method": "ngram", "prompt_lookup_max": 4}'""", {"speculation": "copy"}),
        ("--kv-cache-dtype bf16 --load-format fastsafetensors --chunked-prefill-size -1", {}),
        ("--load-format dummy --chunked-prefill-size 512", {"load_format": "dummy", "max_num_batched_tokens": 512}),
        ("--speculation=mtp --drafter a/b", {"speculation": "mtp", "drafter": "a/b"}),
        ("--tensor-par 2", {"tensor_parallel_size": 2}),
        ("--served-model-name a", {"served_model_name": "a"}),
        ("--served-model-name a b c", {"served_model_name": "a", "served_model_aliases": ("b", "c")}),
        ("""--allowed-origins '["*", "http://a:1"]'""", {"allowed_origins": ("*", "http://a:1")}),
        ("""--default-chat-template-kwargs '{"x": false}'""", {"default_chat_template_kwargs": {"x": False}}),
        ("""--override-generation-config '{"top_k": 5}'""", {"override_generation_config": {"top_k": 5}}),
    ],
)
def test_other_spellings(line, settings):
    config = served(line)
    assert config == ServerConfig(**settings) and hash(config) == hash(ServerConfig(**settings))
    assert all(getattr(config, name) == value for name, value in settings.items())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a/b --model c/d", "model is given twice"),
        ("--api-kye secret", "did you mean --api-key"),
        ("--enable-warp-drive", "If it tunes a newer vLLM or SGLang, leave it out"),
        ("--base-gpu-id 2", "set CUDA_VISIBLE_DEVICES"),
        ("cluster.yaml", "coppice deploy cluster.yaml"),
        ("--pipeline-parallel-size 2", "use --tensor-parallel-size"),
        ("--kv-cache-dtype fp8_inc", "kv_cache_dtype is 'fp8_inc'; it must be one of auto, int8"),
        ("""--speculative-config '{"method": "eagle3"}'""", "is 'eagle3'; use a DFlash drafter"),
        ("--speculative-algorithm NEXTN --drafter a/b", "For a DFlash drafter leave --speculative-algorithm out"),
        ("--speculative-draft-model-path a/b --speculative-algo=EAGLE", "any other kind of draft model"),
        ("--speculative-config dflash", "give a JSON object"),
        ("--tool-call-parser --port 1", "--tool-call-parser needs a value"),
        ("--hf-overrides '{x}'", "hf_overrides is '{x}'; it must be a JSON object"),
        ("--allowed-origins http://a/", "allowed_origins holds 'http://a/'"),
        ("--served-model-name a ''", "served_model_aliases"),
    ],
)
def test_what_cannot_carry_over_names_the_fix(line, message):
    with pytest.raises(ConfigError, match=message):
        served(line)


@pytest.mark.parametrize(("name", "notes"), [("int8", 0), ("fp8", 1), ("fp8_e4m3", 1), ("fp8_e5m2", 1)])
def test_an_fp8_cache_is_said_once_to_be_int8(caplog, name, notes):
    assert served(f"--kv-cache-dtype {name}").kv_cache_dtype == "int8"
    assert caplog.text.count(f"--kv-cache-dtype {name} means int8") == notes


def test_swap_space_points_to_the_host_cache(caplog):
    assert served("--swap-space 16") == ServerConfig()
    assert "--host-cache-gb" in caplog.text


@pytest.mark.parametrize("variable", KEY_VARIABLES)
def test_a_key_from_the_environment(monkeypatch, variable):
    monkeypatch.setenv(variable, "outer")
    assert (served("").api_key, served("--api-key own").api_key) == ("outer", "own")


def test_bench_passes_overrides_to_the_servers_that_it_starts():
    settings = {"hf_overrides": {"tie_word_embeddings": False}}
    assert served(shlex.join(flags_for(settings))) == ServerConfig(**settings)


def test_no_carried_flag_hides_one_of_ours_and_the_page_has_each_renamed_one():
    words = " ".join([*their_flags.RENAMED, *their_flags.UNNEEDED.values(), *their_flags.REFUSED.values()]).split()
    theirs = [word.partition("=")[0] for word in words]
    assert len(set(theirs)) == len(theirs) and not set(theirs) & OURS
    page = (ROOT / "docs/moving-over.md").read_text()
    assert not [flag for flag in their_flags.RENAMED if f"`{flag}`" not in page]


def test_each_flag_of_theirs_is_ours_or_gets_a_note_or_a_fix_and_leaves_the_model_alone(caplog):
    ours = OURS | {"--no-enable-prefix-caching"}
    for line in (ROOT / "tests/data/their-flags.txt").read_text().splitlines()[1:]:
        flag, takes_a_value, several = line.partition("=")
        caplog.clear()
        values = ["7", "8", "--exact"] if several else ["7"] * bool(takes_a_value)
        try:
            words = translate([flag, *values, "a/b"], ours)
        except ConfigError as error:
            assert "is not a flag" not in str(error) and ("; " in str(error)), flag
            continue
        is_dropped = words in (["a/b"], ["--exact", "a/b"]) and f"{flag} is not needed: " in caplog.text
        assert is_dropped or words[0].partition("=")[0] in ours, flag


def test_a_commands_own_flag_comes_before_theirs():
    assert parse(["generate", "--seed", "3", "hi"]).seed == 3


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("coppice ")
