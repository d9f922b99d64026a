"""The checks that `serve deploy` leaves until later or never makes, on a config file and with no cluster."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, get_args

import yaml
from pydantic import BaseModel, ValidationError
from ray.serve.schema import ServeDeploySchema

from coppice.config import ServerConfig
from coppice.errors import ConfigError

from .cards import names_a_size
from .dashboard import IMPORT_PATH, STAMP
from .preflight import check_settings, check_weights_on_hand

_SETTINGS = frozenset(item.name for item in fields(ServerConfig))


class CheckedFile(NamedTuple):
    schema: ServeDeploySchema
    configs: list[ServerConfig]
    sizes_given: list[bool]  # for each, whether the file sets tensor_parallel_size


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which Ray would keep only the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            name = str(key.value)
            if name in seen and name != "<<":
                raise yaml.YAMLError(f"{name} is given again on line {key.start_mark.line + 1}; keep one")
            seen.add(name)
        return node


def _schema_in(annotation: Any) -> type[BaseModel] | None:
    """The schema that a field holds, whether alone, in a list, or as one of several types."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_schema_in, get_args(annotation))), None)


def _advice(key: str, known: Collection[str]) -> str:
    if key.replace("-", "_") in _SETTINGS:
        return "indent it under the application's args"
    if key in ("host", "port"):
        return "put it under http_options"
    if close := difflib.get_close_matches(key.lower(), known, n=1):
        return f"did you mean {close[0]}?"
    return f"the keys here are {', '.join(known)}"


def _ignored_keys(value: Any, schema: type[BaseModel] | None, place: str = "") -> Iterator[str]:
    """A message for each key that Ray would drop. With no schema, `value` is free-form, as runtime_env is."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _ignored_keys(item, schema, f"{place}{index}.")
    if not isinstance(value, dict):
        return
    known = schema.model_fields if schema else {}
    for key, inner in value.items():
        name = str(key)
        holds_anchors = name.startswith("x-") and not place
        if name == "args" and name in known:  # ours are checked as settings
            continue
        if name in known:
            yield from _ignored_keys(inner, _schema_in(known[name].annotation), f"{place}{name}.")
        elif (schema and not holds_anchors) or name.replace("-", "_") in _SETTINGS:
            yield f"{place}{name} would be ignored; {_advice(name, known)}"


def _read(path: Path) -> ServeDeploySchema:
    try:
        values = yaml.load(path.read_text(encoding="utf-8-sig"), _Loader)
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise ConfigError(f"{path} cannot be read as YAML: {error}") from None
    if problem := next(_ignored_keys(values, ServeDeploySchema), None):
        raise ConfigError(f"{path}: {problem}")
    try:
        return ServeDeploySchema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(f"{path}: {'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}") from None


def settings_in(args: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in args.items() if name != STAMP}


def check_file(path: Path) -> CheckedFile:
    schema = _read(path)
    applications = [app for app in schema.applications if app.import_path == IMPORT_PATH]
    if not applications:
        raise ConfigError(f"{path}: no application has import_path {IMPORT_PATH}; start from cluster.yaml")
    configs = []
    for application in applications:
        for deployment in application.deployments:
            if deployment.name not in ("Router", "Api"):
                raise ConfigError(f"{path}: deployments names {deployment.name!r}; the deployments are Router and Api")
        # This shell's environment is not the nodes', so a key that is set here would protect nothing.
        environment = application.runtime_env.get("env_vars") or {}
        config = ServerConfig.from_mapping(settings_in(application.args)).with_key_from(environment)
        check_weights_on_hand(check_settings(config))
        configs.append(config)
    return CheckedFile(schema, configs, [names_a_size(app.args) for app in applications])
