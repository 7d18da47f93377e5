"""Settings: what they are, how people write them, and where they come from."""

from memguard.config.resolve import resolve_config
from memguard.config.settings import Config
from memguard.config.template import default_yaml

__all__ = ["Config", "default_yaml", "resolve_config"]
