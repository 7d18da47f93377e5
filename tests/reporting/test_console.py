import io
import sys
import warnings

import pytest
from rich.console import Console
from rich.progress import Progress
from tqdm import tqdm

from memguard.errors import LeakWarning
from memguard.reporting.console import say, warn


def screen(output):
    """The lines that a terminal is left with, after carriage returns have overwritten text."""
    lines = []
    for raw in output.replace("\b", "").split("\n"):
        line = ""
        for part in raw.split("\r"):
            line = part + line[len(part) :]
        lines.append(line.rstrip())
    return lines


def closed_stream():
    stream = io.StringIO()
    stream.close()
    return stream


def test_say_writes_to_standard_error(capsys):
    say("memguard: hello")
    assert capsys.readouterr() == ("", "memguard: hello\n")


@pytest.mark.parametrize("stream", [None, closed_stream()])
def test_a_missing_or_closed_stream_raises_nothing(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(sys, "stdout", stream)
    say("memguard: hello")
    shown = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, *_: (shown.append(str(text)), sys.stderr.write("."))
        warn("memguard: leak", LeakWarning)
    assert shown == ["memguard: leak"]


def test_an_ascii_stream_gets_escapes(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii", newline="\n")
    monkeypatch.setattr(sys, "stderr", stream)
    say("café")
    assert stream.buffer.getvalue() == b"caf\\xe9\n"


def test_a_tqdm_bar_moves_below_the_message(capsys):
    with tqdm(total=10, desc="Epoch 1", ascii=True, file=sys.stderr):
        say("memguard: hello")
        message, bar = screen(capsys.readouterr().err)
    assert message == "memguard: hello"
    assert bar.startswith("Epoch 1:")


def test_a_rich_bar_prints_the_message_above_itself_without_reading_markup():
    terminal = io.StringIO()
    console = Console(file=terminal, force_terminal=True, force_interactive=True, width=80)
    with Progress(console=console, auto_refresh=False) as progress:
        progress.add_task("Epoch 1")
        say("memguard: cache[/bold]")
        output = terminal.getvalue()
    assert "Epoch 1" in output.partition("memguard: cache[/bold]\n")[2]


@pytest.mark.parametrize(("hook", "lead"), [("on_epoch_end", "\n"), ("on_epoch_begin", "")])
def test_an_open_keras_bar_is_ended_first(capsys, hook, lead):
    import keras

    callback = keras.callbacks.LambdaCallback(**{hook: lambda *_: say("memguard: hello")})
    capsys.readouterr()
    getattr(keras.callbacks.CallbackList([callback]), hook)(0)
    assert capsys.readouterr().err == f"{lead}memguard: hello\n"


def test_a_warning_points_past_the_framework_at_the_users_line():
    framework = {"__name__": "lightning.pytorch.trainer", "warn": warn}
    exec("def fit(category): warn('memguard: leak', category)", framework)
    with pytest.warns(LeakWarning, match="memguard: leak") as caught:
        framework["fit"](LeakWarning)
    assert caught[0].filename == __file__


def test_an_error_filter_raises_through_an_open_bar():
    with tqdm(total=1, file=sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("error", LeakWarning)
        with pytest.raises(LeakWarning):
            warn("memguard: leak", LeakWarning)


@pytest.mark.parametrize(
    ("filters", "is_heard"),
    [
        ([{"action": "ignore"}], True),
        ([{"action": "ignore", "category": UserWarning}], True),
        ([{"action": "error"}], True),
        ([{"action": "error", "category": UserWarning, "module": "tests"}], True),
        ([{"action": "error"}, {"action": "ignore"}], True),
        ([{"action": "ignore", "category": LeakWarning}, {"action": "error"}], True),
        ([{"action": "error"}, {"action": "ignore", "category": LeakWarning}], False),
        ([{"action": "ignore", "category": LeakWarning}], False),
        ([{"action": "ignore", "category": LeakWarning}, {"action": "ignore"}], False),
        ([{"action": "ignore", "message": "memguard: .*"}], False),
    ],
)
def test_only_a_filter_that_names_the_warning_silences_it(filters, is_heard):
    with warnings.catch_warnings(record=True) as heard:
        warnings.resetwarnings()
        for each in filters:
            warnings.filterwarnings(**each)
        warn("memguard: leak", LeakWarning)
    assert [str(warning.message) for warning in heard] == ["memguard: leak"] * is_heard


@pytest.mark.parametrize("blanket", ["ignore", "error"])
def test_a_filter_that_names_the_warning_raises_it_under_a_later_blanket_one(blanket):
    with warnings.catch_warnings():
        warnings.simplefilter("error", LeakWarning)
        warnings.simplefilter(blanket)
        with pytest.raises(LeakWarning):
            warn("memguard: leak", LeakWarning)


def test_no_line_of_source_follows_the_advice():
    with warnings.catch_warnings(record=True) as heard:
        warnings.resetwarnings()
        warn("memguard: leak", LeakWarning, f"{__file__}:1")
    (warning,) = heard
    shown = warnings.formatwarning(warning.message, LeakWarning, __file__, 1, warning.line)
    assert shown == f"{__file__}:1: LeakWarning: memguard: leak\n"
