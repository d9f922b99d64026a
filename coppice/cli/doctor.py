"""Check a set-up, time or tune its rounds, or write a drafter's missing config. The status is 1 for a problem."""

import argparse
import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ..config import EngineConfig, ServerConfig
from ..devices import choose_device
from ..doctor.drafters import bare_weights, check_drafter, repair
from ..doctor.findings import GIB, Finding
from ..doctor.host import Host, check_host, this_host
from ..doctor.link import LinkTrials, check_link, link_here
from ..doctor.memory import Fit, check_cpu_cache
from ..doctor.projection import HOST_MEMORY
from ..doctor.ranks import choose_ranks
from ..doctor.speed import Load
from ..doctor.tune import tune
from ..doctor.vision import check_vision
from ..errors import ConfigError
from ..link.processes import visible_gpus
from ..link.trial import check_setting
from ..pair import Pair, check_weights, resolve
from ..speculation import method_of
from ..text.prompts import read_prompts
from ..text.tokenizer import Tokenizer, has_tokenizer
from ..weights.hub import is_hub_id
from ..weights.tensor_files import weight_files
from . import doctor_speed

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", help="a file such as cluster.yaml, in place of the settings; or the model")
    timing = parser.add_mutually_exclusive_group()
    timing.add_argument("--speed", action="store_true", help="time a round and its parts, and name the largest gap")
    timing.add_argument("--tune", action="store_true", help="find and store the kernels' best tilings for these GPUs")
    parser.add_argument(
        "--json", action="store_true", help="with --speed: print one object, with versions and hardware"
    )
    Load.add_flags(parser)
    parser.add_argument("--write", type=Path, metavar="DIR", help="leave the drafter here with its measured config")
    parser.add_argument(
        "--measure",
        action=argparse.BooleanOptionalAction,
        help="load the weights and measure the drafter; by default only with --drafter",
    )
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="to measure on, in place of the built-in ones")
    parser.add_argument("--gpus", metavar="GIB,GIB", help="plan for cards of these sizes, not this machine's")
    for flag, kind in (("--host", str), ("--port", int)):  # so that a server's command line can be pasted
        parser.add_argument(flag, type=kind, help=argparse.SUPPRESS)
    ServerConfig.add_flags(parser)
    parser.set_defaults(run=run)


def _container() -> Host:
    from serve_app.node import CGROUP, within_limits

    host = this_host()
    cpus, memory = within_limits(CGROUP, host.cpus, host.memory)
    return host._replace(cpus=cpus, memory=memory)


def _planned(host: Host, gpus: str | None) -> Host:
    if gpus is None:
        return host
    try:
        sizes = tuple(int(float(size) * GIB) for size in gpus.split(","))
    except (ValueError, OverflowError):
        sizes = (0,)
    if min(sizes) <= 0:
        raise ConfigError(f"--gpus is {gpus!r}; give each card's GiB, as in 47.4,47.4")
    return host._replace(gpus=sizes, unlinked=None, gpu_problem=None)


def _check_model(pair: Pair, *, may_lack_files: bool, is_for_here: bool) -> Finding:
    """What `serve` checks before it downloads the weights."""
    from serve_app.cluster.preflight import check_machine, check_settings

    config = pair.config
    absence = None
    try:
        if is_for_here:
            check_machine(pair)
        if has_tokenizer(config.tokenizer_source):
            check_settings(config if isinstance(config, ServerConfig) else ServerConfig(**asdict(config)))
        else:
            absence = f"{config.model} has no tokenizer; copy its files there from the model's release"
    except ConfigError as error:
        return Finding("problem", "model", str(error))
    if not absence and config.load_format != "dummy" and not is_hub_id(config.model):
        try:
            weight_files(pair.folder("model"))
        except ConfigError as error:
            absence = str(error)
    if absence:
        return Finding("warning" if may_lack_files else "problem", "model", f"it cannot be served yet: {absence}")
    return Finding("ok", "model", f"{config.model} can be deployed with speculation {config.speculation}")


def _problem_in(topic: str, check: Callable[[], None]) -> Iterator[Finding]:
    try:
        check()
    except ConfigError as error:
        yield Finding("problem", topic, str(error))


def _check_set_up(pair: Pair, host: Host, size_given: bool, *, has_the_gpus: bool) -> Iterator[Finding]:
    config = pair.config
    if config.device == "cpu" or not host.gpus:
        yield from check_host(host, config)
        yield from check_vision(pair, on_gpu=False)
        yield from _problem_in("context", lambda: check_cpu_cache(pair))
        yield from _problem_in("link", lambda: check_setting(config.link, config.tensor_parallel_size, on_gpu=False))
        return
    if config.tensor_parallel_size > len(host.gpus):
        text = f"tensor_parallel_size is {config.tensor_parallel_size} and there are {len(host.gpus)}; lower it"
        yield from check_host(host, config)
        yield Finding("problem", "GPUs", text)
        return
    trials = LinkTrials(config.link)
    if size_given or len(host.gpus) == 1:
        fit = Fit(pair, host.gpus)
    else:
        find_link = partial(link_here, config.link, trials) if has_the_gpus else lambda: HOST_MEMORY
        fit, reason = choose_ranks(pair, host.gpus, find_link)
        yield Finding("ok", "GPUs", reason)
    ranks = fit.pair.config.tensor_parallel_size
    yield from check_host(host, fit.pair.config)
    yield from check_vision(fit.pair, on_gpu=True)
    yield from fit.findings()
    if ranks > 1 and has_the_gpus:
        yield check_link(visible_gpus(ranks), trials)
    else:
        yield from _problem_in("link", lambda: check_setting(config.link, ranks, on_gpu=True))


def _on_one_gpu(pair: Pair, host: Host) -> Pair:
    """Measuring takes one GPU, so a target that does not fit is quantised for it."""
    config = replace(pair.config, tensor_parallel_size=1, max_num_seqs=8, max_model_len=None)
    may_quantise = host.gpus and config.device != "cpu" and not pair.target.quantisation
    if may_quantise and not Fit(replace(pair, config=replace(config, placement="fused")), host.gpus[:1]).tokens:
        log.info("measuring with the target in FP8, so that it fits one GPU")
        config = replace(config, quantization="fp8")
    return replace(pair, config=config)


def _examine(config: EngineConfig, flags: argparse.Namespace, size_given: bool) -> Iterator[Finding]:
    from serve_app.cluster.preflight import check_weights_on_hand

    host = _container()
    bare = bare_weights(config.drafter_source, bool(flags.write)) if config.drafter_source else None
    if bare and not flags.write:
        raise ConfigError(f"drafter {config.drafter} comes with no config.json; add --write DIR to have one measured")
    pair = resolve(config.without_speculation() if bare else config)
    asked_to_measure = "drafter" in flags if flags.measure is None else flags.measure
    measure = flags.write or asked_to_measure
    drafts = method_of(config if bare else pair.config).dflash and config.load_format != "dummy"
    if flags.write and not drafts:
        raise ConfigError("--write measures a drafter's weights; leave out --speculation and --load-format")
    tokenizer = cache(lambda: Tokenizer(config.tokenizer_source, config.own_template))
    prompts = [prompt.token_ids for prompt in read_prompts(flags.prompts, tokenizer)] if flags.prompts else []
    if bare:
        yield from repair(_on_one_gpu(pair, host), bare, prompts, flags.write)
        return
    if not (measure and drafts):
        check_weights_on_hand(pair)
    # A plan for other cards takes only config.json, and a drafter can be measured on token ids.
    may_lack_files = flags.gpus is not None or bool(measure and prompts)
    yield _check_model(pair, may_lack_files=may_lack_files, is_for_here=flags.gpus is None)
    yield from _check_set_up(pair, _planned(host, flags.gpus), size_given, has_the_gpus=flags.gpus is None)
    if measure and drafts:
        check_weights(pair)
        yield from check_drafter(_on_one_gpu(pair, host), prompts, flags.write)


class _SetUp(NamedTuple):
    config: EngineConfig
    size_given: bool
    access_problem: str | None = None


def _from_file(path: Path, flags: argparse.Namespace) -> list[_SetUp]:
    from serve_app.cluster.checkup import check_file
    from serve_app.cluster.preflight import access_problem

    if given := [item.name for item in fields(ServerConfig) if item.name in flags]:
        raise ConfigError(f"{given[0]} is given beside {path}; set it in that file, or leave the file out")
    schema, configs, sizes_given = check_file(path)
    return [
        _SetUp(config, size_given, access_problem(schema.http_options.host, config))
        for config, size_given in zip(configs, sizes_given, strict=True)
    ]


def _set_ups(flags: argparse.Namespace) -> list[_SetUp]:
    if flags.config:
        path = Path(flags.config)
        if path.suffix in (".yaml", ".yml") or path.is_file():
            return _from_file(path, flags)
        if vars(flags).setdefault("model", flags.config) != flags.config:
            raise ConfigError(f"model is given twice, as {flags.config} and as --model {flags.model}; keep one")
    servers_own = {item.name for item in fields(ServerConfig)} - {item.name for item in fields(EngineConfig)}
    kind = ServerConfig if flags.speed or flags.tune or servers_own & set(vars(flags)) else EngineConfig
    return [_SetUp(kind.from_flags(flags), "tensor_parallel_size" in flags)]


def _findings(flags: argparse.Namespace) -> Iterator[Finding]:
    from serve_app.cluster.preflight import check_port

    if flags.gpus is None and (flags.host, flags.port) != (None, None):
        host, port = flags.host or "127.0.0.1", 8000 if flags.port is None else flags.port
        yield from _problem_in("address", lambda: check_port(host, port, may_be_taken=True))  # perhaps by this server
    for config, size_given, access_problem in _set_ups(flags):
        if access_problem:  # only the head knows whether it has a key
            yield Finding("warning", "api_key", f"{access_problem}. Without one of these, a deployment is refused")
        yield from _examine(config, flags, size_given)


def _one_set_up(flags: argparse.Namespace, flag: str) -> _SetUp:
    if flags.write or flags.measure or flags.prompts:
        raise ConfigError(f"{flag} times rounds on random prompts; run --write, --measure and --prompts without it")
    set_up, *others = _set_ups(flags)
    if others:
        raise ConfigError(f"{flags.config} has several applications, and {flag} times one; give a file with that one")
    return set_up


def _time_rounds(flags: argparse.Namespace) -> None:
    config, size_given, _ = _one_set_up(flags, "--speed")
    host = _planned(_container(), flags.gpus)
    load = Load.from_flags(flags)
    doctor_speed.run(config, load, host, size_given=size_given, is_planned=bool(flags.gpus), as_json=flags.json)


def _tuned(flags: argparse.Namespace) -> Iterator[Finding]:
    if flags.gpus:
        raise ConfigError("--tune times kernels on this machine's own cards; leave out --gpus")
    config, size_given, _ = _one_set_up(flags, "--tune")
    pair, host = resolve(config), _container()
    if choose_device(config).type == "cpu":
        yield Finding("ok", "tune", "there is nothing to tune, since this would run on CPU, and only GPUs use tilings")
        return
    pair = doctor_speed.fit_to(pair, host, size_given=size_given, is_planned=False).pair
    check_weights(pair)  # so that a download does not take the time
    yield from tune(pair, len(host.gpus), host.cpus)


def run(flags: argparse.Namespace) -> int:
    if flags.speed:
        _time_rounds(flags)
        return 0
    if flags.json or "context" in flags or "streams" in flags:
        raise ConfigError("--json, --context and --streams are for --speed; add it, or leave them out")
    status = 0
    for finding in _tuned(flags) if flags.tune else _findings(flags):
        print(finding, flush=True)
        if finding.level == "problem":
            status = 1
    return status
