"""A location is a statement that stores and runs. ``# <-`` marks it, if there is one."""

import textwrap

import pytest

from memguard.measure.source.holder import Sought
from memguard.measure.source.liveness import Running
from memguard.measure.source.program import Program
from memguard.measure.source.search import find_store

PROGRAM = """
class Net:
    def __init__(self, debug):
        self.kept, self.debug, self.mode, self.is_due = make(), debug, "fast", False
    def training_step(self, x):
        self.is_due = x.is_large
{body}
"""
KEPT = Sought(["kept"], ["Net"])
SETTINGS = {"debug": False, "mode": "fast", "is_due": False, "training": False}


@pytest.mark.parametrize(
    "body",
    [
        "self.kept.seek(0)",
        "self.kept.rewind(x)",
        "if self.debug:\n    self.kept.add_callback(x)",
        "if self.debug and x:\n    self.kept.append(x)\nelse:\n    self.kept.update(x)  # <-",
        "if self.mode == 'slow':\n    self.kept.append(x)\nelif x:\n    self.kept.put(x)  # <-",
        "if not self.debug:\n    return\nself.kept.append(x)",
        "if self.debug or x:\n    self.kept.append(x)  # <-",
        "if self.is_due:\n    self.kept.append(x)  # <-",
        "if self.training:\n    self.kept.append(x)  # <-",
        "def never():\n    self.kept.append(x)",
        "def later():\n    self.kept.append(x)  # <-\nsubmit(later)",
        "def keep():\n    self.kept.append(x)\nif self.debug:\n    keep()",
        "with self.kept if x else Tape():  # <-\n    pass",
        "print(x, file=self.kept)  # <-",
    ],
)
def test_a_statement_must_store_and_run(tmp_path, body):
    file, text = tmp_path / "net.py", PROGRAM.format(body=textwrap.indent(body, " " * 8))
    file.write_text(text)
    marked = [n for n, line in enumerate(text.splitlines(), 1) if line.endswith("# <-")]
    store = find_store(Program([str(file)]), KEPT, running=Running(SETTINGS))
    assert ([store.line] if store else []) == marked


@pytest.mark.parametrize(("call", "is_found"), [("add_callback", False), ("append", True)])
def test_in_a_method_that_nothing_calls_only_a_sure_store_counts(tmp_path, call, is_found):
    file = tmp_path / "net.py"
    file.write_text(f"class Net:\n    def write(self, x):\n        self.kept.{call}(x)\n")
    assert bool(find_store(Program([str(file)]), KEPT, running=Running())) is is_found
