"""The commented file of defaults."""

from __future__ import annotations

import json

from memguard.config.settings import Config
from memguard.records.units import KIB

_HEADER = """\
# memguard's settings, all at their defaults.
# Use them with MemGuard("memguard.yaml"), or name this file in $MEMGUARD_CONFIG.
"""


def default_yaml() -> str:
    """A YAML file that explains every option and loads as ``Config()``."""
    return _HEADER + "".join(
        f"\n# {field.description}\n{name}: {_as_typed(name, field.default)}\n"
        for name, field in Config.model_fields.items()
    )


def _as_typed(name: str, default: object) -> str:
    if name == "min_growth" and isinstance(default, int):
        return f"{default / KIB:g} KiB"
    if isinstance(default, float):
        return f"{default * 100:g}%"
    return default if isinstance(default, str) else json.dumps(default)
