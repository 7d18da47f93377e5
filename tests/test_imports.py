"""Files of the program's that are named like modules which memguard needs."""

import os
import re
import sys
from importlib import metadata

import pytest

from memguard.imports import DEPENDENCIES
from tests.cli.launch import MEMGUARD, run, write_script

NAMES = (
    *("statistics", "decimal", "numbers", "zoneinfo", "csv", "json", "random", "typing", "ast"),
    *("resource", "signal", "shutil", "locale", "yaml", "psutil", "pydantic", "typing_extensions"),
)

PROGRAM = """
    import importlib, sys
    early, late = sys.argv[1::2], sys.argv[2::2]
    mine = [importlib.import_module(name) for name in early]
    import memguard

    kept = []
    with memguard.watch({}) as guard:
        for epoch in guard.epochs(range(8)):
            kept.append(bytearray(2**20))
    print("late")
    assert all(importlib.import_module(name).MINE for name in late)
    assert mine == [importlib.import_module(name) for name in early]
    print(memguard.load_report("memguard_logs").findings[0].holder)
"""


@pytest.mark.parametrize("how", ["command", "library"])
def test_memguard_gets_the_real_modules_and_the_program_its_own(tmp_path, how):
    for name in NAMES:
        (tmp_path / f"{name}.py").write_text("MINE = True; print(__name__)")
    write_script(tmp_path, PROGRAM)
    start = (*MEMGUARD, "run") if how == "command" else (sys.executable,)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), "."]))

    done = run(tmp_path, *start, "train.py", *NAMES, PYTHONPATH=path)

    assert done.stdout.split() == [*NAMES[::2], "late", *NAMES[1::2], "kept"], done.stderr


def test_every_required_library_is_protected():
    modules = {}
    for module, distributions in metadata.packages_distributions().items():
        for name in distributions:
            modules.setdefault(name.lower().replace("_", "-"), set()).add(module)
    required = metadata.requires("memguard-ml") + metadata.requires("pydantic")
    for requirement in (each for each in required if ";" not in each):
        name = re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")
        assert name not in modules or modules[name] & DEPENDENCIES, name


def test_compiling_memguard_is_owed_only_while_its_bytecode_is_not_cached(tmp_path):
    program = """
    import memguard
    with memguard.watch({}, log_dir=None, overhead=1e-6):
        from memguard.guard.budget import OF_THIS_PROCESS
        print(OF_THIS_PROCESS.owed > 0)
    """
    write_script(tmp_path, program)
    cache = {"PYTHONPYCACHEPREFIX": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
    owes = [run(tmp_path, sys.executable, "train.py", **cache).stdout.strip() for _ in range(2)]
    assert owes == ["True", "False"]
