"""Combines a file or mapping, the environment and keywords into one ``Config``."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from memguard.config.settings import Config
from memguard.config.yaml_file import SECTION, read_entries
from memguard.errors import ConfigError
from memguard.interpreter import signals

_VARIABLE = "MEMGUARD_CONFIG"
_COPY = "MEMGUARD_CONFIG_COPY"  # JSON: a file's path, and the options in it


def resolve_config(
    config: str | os.PathLike[str] | Mapping[str, Any] | Config | None,
    overrides: Mapping[str, object],
) -> Config:
    """``config`` with ``overrides`` on top. With no config, ``$MEMGUARD_CONFIG`` names the file."""
    options = {**_options(config), **overrides}
    with signals.deferred():  # the first one imports much of pydantic
        return Config(**options)


def variables_for(path: Path, options: Mapping[str, object]) -> dict[str, str]:
    """The environment that gives child processes a file's options, whatever becomes of the file."""
    return {_VARIABLE: str(path), _COPY: json.dumps({str(path): options})}


def _options(config: object) -> dict[str, object]:
    if config is None:
        return _from_environment()
    if isinstance(config, Config):
        return dict(config)
    if isinstance(config, str | os.PathLike):
        return _from_file(Path(os.path.expanduser(config)))
    if isinstance(config, Mapping):
        return _from_mapping(config)
    raise ConfigError(
        f"config must be a YAML file's path, a mapping or a Config, not {type(config).__name__}"
    )


def _from_environment() -> dict[str, object]:
    path = os.environ.get(_VARIABLE)
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(os.environ[_COPY])[path])
    try:
        return _options(path) if path else {}
    except ConfigError as error:
        raise ConfigError(f"${_VARIABLE}: {error}") from None


def _from_file(path: Path) -> dict[str, object]:
    entries = read_entries(path, Config.model_fields)
    for entry in entries:
        try:
            Config(**{entry.name: entry.value})
        except ConfigError as error:
            raise ConfigError(f"{path}:{entry.line}: {error}") from None
    return {entry.name: entry.value for entry in entries}


def _from_mapping(config: Mapping[Any, object]) -> dict[str, object]:
    section = config.get(SECTION, config)
    if section is None:
        return {}
    if not isinstance(section, Mapping):
        raise ConfigError(f"{SECTION!r} must be a mapping of options, not {type(section).__name__}")
    return {str(name): value for name, value in section.items()}
