"""A server takes the cards that it needs, or says before any download what to change."""

import json
import logging

import pytest

from coppice.cli import main
from coppice.config import EngineConfig, ServerConfig
from coppice.doctor.projection import HOST_MEMORY
from coppice.errors import ConfigError
from serve_app import deployments, launch
from tests.cards import A6000, THE_27B
from tests.checkpoints import ROOT


class Started(Exception):
    """The weights would now be downloaded."""


@pytest.fixture
def two_cards(monkeypatch):
    """Each way of starting goes as far as the download. The settings that it would serve are added to the list."""
    served = []

    def fit_to_cards(*arguments, **options):
        served.append(fit(*arguments, **options))
        return served[-1]

    def start(_):
        raise Started

    fit = launch.fit_to_cards
    monkeypatch.setattr(launch, "gpu_sizes", lambda: (A6000,) * 2)
    monkeypatch.setattr(launch, "check_settings", lambda _: None)  # the shapes come with no tokenizer
    monkeypatch.setattr(launch, "check_port", lambda *_: None)
    monkeypatch.setattr(launch, "fit_to_cards", fit_to_cards)
    monkeypatch.setattr(launch, "prepare_node", start)
    monkeypatch.setattr(deployments, "cluster_gpus", lambda: (A6000,) * 2)
    monkeypatch.setattr(deployments, "application", lambda config: config)
    return served


def test_serve_takes_two_cards_for_the_27b_and_says_so(two_cards, caplog):
    with pytest.raises(Started), caplog.at_level(logging.INFO, "coppice"):
        main(["serve", THE_27B["model"], "--drafter", THE_27B["drafter"]])
    assert two_cards[0].tensor_parallel_size == 2
    assert "so it will be 2" in caplog.text and "one stream of 262144" in caplog.text


@pytest.mark.slow
def test_a_model_that_fits_one_card_takes_two_if_the_link_is_fast_enough(two_cards, monkeypatch):
    int4 = THE_27B | {"model": THE_27B["model"] + "-int4", "max_model_len": 65536}
    monkeypatch.setattr(deployments, "cluster_link", lambda _: HOST_MEMORY)
    assert deployments.build(int4).tensor_parallel_size == 2


def test_a_size_of_one_stays_and_is_refused_before_the_download(two_cards, capsys):
    assert main(["serve", THE_27B["model"], "--drafter", THE_27B["drafter"], "--tp", "1"]) == 2
    error = capsys.readouterr().err
    assert "will not fit" in error and "the setting that costs most is" in error
    assert "raise tensor_parallel_size" in error


def test_a_config_file_chooses_as_the_flags_do(two_cards):
    assert deployments.build(THE_27B).tensor_parallel_size == 2
    thrifty = {"max_num_seqs": 2, "prefix_snapshots": 2, "max_num_batched_tokens": 1024, "gpu_memory_utilization": 0.97}
    with pytest.raises(ConfigError, match="max_model_len is 262144 and the cache has room for"):
        deployments.build(THE_27B | thrifty | {"tensor-parallel-size": 1, "max_model_len": 262144})


def test_the_settings_own_default_is_one():
    assert EngineConfig().tensor_parallel_size == ServerConfig.from_mapping({}).tensor_parallel_size == 1


def test_doctor_reads_prompts_with_the_files_chat_template(tmp_path, capsys):
    """The model has no template of its own."""
    args = {
        "model": str(ROOT / "tests/data/parity/target"),
        "speculation": "off",
        "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}",
    }
    application = {"name": "coppice", "import_path": "serve_app.deployments:build", "args": args}
    (tmp_path / "cluster.yaml").write_text(json.dumps({"applications": [application]}))
    (tmp_path / "prompts").write_text(json.dumps({"messages": [{"role": "user", "content": "b j e"}]}))
    assert main(["doctor", str(tmp_path / "cluster.yaml"), "--prompts", str(tmp_path / "prompts")]) == 0
    assert "can be deployed" in capsys.readouterr().out
