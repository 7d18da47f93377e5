"""The constructor and the report that every callback shares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from memguard.config import Config, resolve_config
from memguard.errors import ConfigError
from memguard.guard.session import Session
from memguard.integrations.restart import files
from memguard.records import Finding
from memguard.reporting.report import Report

# None cannot stand for "not given" here, since it means "never write". It is a plain string
# because LightningCLI writes every default into the config file that it saves.
_UNSET = "<unset>"


class Configured:
    """Watches memory, names what leaks and, if asked, fixes it.

    Each keyword overrides the option of its name in ``config``; see docs/configuration.md.

    Args:
        config: A YAML file, a mapping or a ``memguard.Config``. By default, the file that
            ``$MEMGUARD_CONFIG`` names, if it is set.
        fix: ``off``, ``safe``, ``aggressive``, or a list of fix names.
        drop: Holder patterns whose old entries may be dropped.
        ignore: Holder patterns or kinds that are meant to grow.
        on_leak: ``warn``, ``stop`` or ``raise``.
        on_limit: ``warn``; ``stop`` to save a checkpoint and end before memory runs out; or
            ``restart`` to go on from it in a new process.
        memory_limit: The host limit, or ``auto``.
        patience: Rises that confirm a leak which grows once per epoch, save or fit.
        min_growth: The rise that counts, for a named holder.
        overhead: Share of the run's time for measuring.
        inspect_layers: Search the layers for a native leak.
        trace_native: Find the Python line behind growth that no object holds. Needs memray.
        log_dir: Where to write logs: a path, ``auto``, or None for never. The environment's
            ``MEMGUARD_RUN_DIR`` takes precedence.
        spill_dir: Where the ``spill`` fix keeps its files.
        metrics: Send ``memguard/...`` scalars to the framework's loggers.
        enabled: False makes the callback inert.
        on_finding: Called with the ``Finding`` at each change of its status.

    Raises:
        memguard.ConfigError: If a setting, or the file, cannot be used.
    """

    # LightningCLI reads these annotations, and refuses keys that only ``**options`` would take.
    def __init__(
        self,
        config: str | Path | Mapping[str, Any] | Config | None = None,
        *,
        fix: str | Sequence[str] | bool | None = None,
        drop: str | Sequence[str] | None = None,
        ignore: str | Sequence[str] | None = None,
        on_leak: str | None = None,
        on_limit: str | None = None,
        memory_limit: int | float | str | None = None,
        patience: int | None = None,
        min_growth: int | float | str | None = None,
        overhead: float | str | None = None,
        inspect_layers: bool | None = None,
        trace_native: bool | None = None,
        log_dir: str | Path | None = _UNSET,
        spill_dir: str | Path | None = None,
        metrics: bool | None = None,
        enabled: bool | None = None,
        on_finding: Callable[[Finding], object] | None = None,
        **misspelt: object,
    ) -> None:
        given = dict(locals())
        if on_finding is not None and not callable(on_finding):
            raise ConfigError(f"on_finding must be a function, not {type(on_finding).__name__}")
        names = (name for name in Config.model_fields if name != "log_dir")
        overrides = {name: given[name] for name in names if given[name] is not None}
        if log_dir != _UNSET:
            overrides["log_dir"] = log_dir
        super().__init__()
        self._session = Session(resolve_config(config, overrides | misspelt))
        self._session.on_finding = on_finding
        if self.config.enabled and self.config.on_limit == "restart":
            files.watch()

    @property
    def config(self) -> Config:
        """The settings in force."""
        return self._session.config

    @property
    def report(self) -> Report:
        """What has been found in every fit so far. Readable at any time."""
        return self._session.report()
