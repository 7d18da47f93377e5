"""The options, their defaults and their meanings."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from memguard.config import values
from memguard.errors import ConfigError
from memguard.imports import own_imports
from memguard.records.redaction import redact
from memguard.records.units import KIB

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlevel = 2


def _one_of(*choices: str) -> BeforeValidator:
    return BeforeValidator(partial(values.choice, among=choices))


class Config(BaseModel):
    """memguard's settings, checked and immutable.

    Values may be written as in a YAML file, and are stored in one normal form:

    >>> Config(fix="Safe", memory_limit="1.5 GiB").memory_limit
    1610612736

    Raises:
        ConfigError: for an unknown option or a bad value.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    fix: Annotated[
        Literal["off", "safe", "aggressive"] | tuple[str, ...], BeforeValidator(values.fix)
    ] = Field(
        default="off",
        description=f"off, safe, aggressive, or a list from {', '.join(values.FIXES)}.",
    )
    drop: Annotated[tuple[str, ...], BeforeValidator(values.patterns)] = Field(
        default=(),
        description="Holder patterns whose old entries may be dropped, at any fix level.",
    )
    ignore: Annotated[tuple[str, ...], BeforeValidator(values.patterns_or_kinds)] = Field(
        default=(),
        description="Holder patterns, or kinds of finding, that are meant to grow.",
    )
    on_leak: Annotated[Literal["warn", "stop", "raise"], _one_of("warn", "stop", "raise")] = Field(
        default="warn",
        description="When a leak is confirmed: warn, stop or raise.",
    )
    on_limit: Annotated[Literal["warn", "stop", "restart"], _one_of("warn", "stop", "restart")] = (
        Field(
            default="warn",
            description="As memory runs out: warn, stop with a checkpoint, or restart.",
        )
    )
    memory_limit: Annotated[int | Literal["auto"], BeforeValidator(values.memory_limit)] = Field(
        default="auto",
        description="Host limit, such as 16 GiB; auto is the tightest of cgroup, rlimit, machine.",
    )
    patience: Annotated[int, BeforeValidator(values.patience)] = Field(
        default=5,
        description="Rises that confirm a leak which grows once per epoch or fit; 2 or more.",
    )
    min_growth: Annotated[int, BeforeValidator(values.size)] = Field(
        default=256 * KIB,
        description="The rise that counts for a named holder; unnamed growth needs more.",
    )
    overhead: Annotated[float, BeforeValidator(values.share)] = Field(
        default=0.01,
        description="Share of the run's time that measuring may take.",
    )
    inspect_layers: Annotated[bool, BeforeValidator(values.switch)] = Field(
        default=False,
        description="Run layers in isolation to find the one that leaks native memory.",
    )
    trace_native: Annotated[bool, BeforeValidator(values.switch)] = Field(
        default=False,
        description="Find the Python line behind growth that no object holds, with memray.",
    )
    log_dir: Annotated[Literal["auto"] | Path | None, BeforeValidator(values.optional_folder)] = (
        Field(
            default="auto",
            description="Folder for logs; auto starts memguard_logs/ on suspicion; null: no log.",
        )
    )
    spill_dir: Annotated[Literal["auto"] | Path, BeforeValidator(values.folder)] = Field(
        default="auto",
        description="Folder on a real disk for the spill fix; auto picks one.",
    )
    metrics: Annotated[bool, BeforeValidator(values.switch)] = Field(
        default=False,
        description="Send memguard/... scalars to the framework's loggers.",
    )
    enabled: Annotated[bool, BeforeValidator(values.switch)] = Field(
        default=True,
        description="false makes the callback inert.",
    )

    def __init__(self, /, **options: Any) -> None:
        _check_names(options)
        try:
            with own_imports:  # the first one imports much of pydantic
                super().__init__(**options)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            name = str(error["loc"][0])
            reason = error["msg"].removeprefix("Value error, ")
            raise ConfigError(f"{name} cannot be {_brief.repr(options[name])}: {reason}") from None

    @property
    def fixes(self) -> frozenset[str]:
        """The names of the fixes that ``fix`` enables."""
        return frozenset(values.FIX_LEVELS[self.fix] if isinstance(self.fix, str) else self.fix)


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in Config.model_fields:
            choices = values.expected(Config.model_fields, name)
            raise ConfigError(f"unknown option {_brief.repr(redact(name))}: {choices}")
