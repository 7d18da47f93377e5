"""Cells in a real IPython shell."""

import pytest

from tests.programs import result_of, write_program

pytest.importorskip("IPython")

SHELL = """
    import json, sys
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_cell("import memguard, numpy as np\\nclass Model: pass", store_history=True)
    CELL = "model = Model()\\nmodel.w = np.ones(2**20)\\n" + (
        "with memguard.watch(model) as guard:\\n    list(guard.epochs(range(2)))\\n"
    )
"""


def result(program):
    return result_of(write_program(SHELL + program), IPYTHONDIR="ipython")


def test_results_are_put_down_to_out_although_the_cell_is_edited_each_time():
    holders = result("""
    for edit in range(9):
        shell.run_cell("# edited\\n" * edit + CELL + "model", store_history=True)
    print(json.dumps([finding.holder for finding in shell.user_ns["guard"].report.findings]))
    """)
    assert holders == ["Out"]


def test_what_the_last_traceback_holds_is_named():
    before, after = result("""
    shell.run_cell("def fail():\\n    big = np.ones(2**23)\\n    1 / 0\\nfail()")
    shell.run_cell(CELL, store_history=True)
    import gc, memguard
    before = str(shell.user_ns["guard"].report)
    shell.run_cell("1/0")
    gc.collect()
    print(json.dumps([before, str(memguard.snapshot())]))
    """)
    assert "64.0 MiB  big (in the last error's traceback)" in before
    assert "run 1/0" in before
    assert "64.0 MiB" not in after


def test_a_line_is_given_by_its_cell():
    report = result("""
    loop = "for _ in guard.epochs(range(8)):\\n        kept.append(np.ones(2**17))"
    shell.run_cell(f"kept = []\\nwith memguard.watch(None) as guard:\\n    {loop}", True)
    print(json.dumps(str(shell.user_ns["guard"].report)))
    """)
    assert "where   Cell In[2], line 4" in report


def test_cells_are_told_apart_and_known_again():
    fits = result("""
    def fits(source, **how):
        shell.run_cell(source, store_history=True, **how).raise_error()
        return shell.user_ns["guard"].report._summaries[0].fits

    shell.run_cell(
        "def train(model, epochs=1):\\n global guard\\n"
        " with memguard.watch(model) as guard: list(guard.epochs(range(epochs)))"
    )
    first, second = "a = Model()\\ntrain(a)", "b = Model()\\ntrain(b)"
    edited = "a = Model()\\nn = 2  # longer\\n\\ntrain(a, n)"
    print(json.dumps([
        [fits(source) for source in (first, second, first, edited, second)],
        [fits(first, cell_id="x"), fits(first, cell_id="y"), fits(second, cell_id="x")],
        [fits("for _ in range(3): train(a)", cell_id="z")],
        [fits("train(a)\\ntrain(b)", cell_id="w")],
    ]))
    """)
    assert fits == [[1, 1, 2, 3, 2], [1, 1, 2], [3], [1]]
