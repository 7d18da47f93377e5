"""Names are shown, and text that may be a secret is written nowhere."""

import random
import string
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

import memguard
from memguard.guard.faults import Faults
from memguard.records import paths
from memguard.records.redaction import is_name
from memguard.records.units import MIB

TOKEN = "xk_9fQ2vLz7TbW4mHd8"

NAMES = """
    loss val_acc_top5 layer1 input_ids hiddenStates conv1x1_bn resnet101 ResNet50 Dense_0 mAP50
    W_ih qkv seq2seq CIFAR10 bbox_xywh step_10000 wav2vec2 val/loss données SmoothL1Loss
    all_validation_step_outputs_for_the_end_of_this_epoch transformers.models.gpt2.modeling_gpt2
"""
SECRETS = """
    Tr0ub4dor3 S3cr3tP4ss Passw0rd Summer2024 password123 p@ssword correcthorsebatterystaple
    user_4817263541 a3f9c21e me@example.com https://me:pw@example.com AKIAIOSFODNN7EXAMPLE
"""


def test_names_are_told_from_passwords_and_addresses():
    assert [name for name in NAMES.split() if not is_name(name)] == []
    assert [secret for secret in SECRETS.split() if is_name(secret)] == []


@pytest.mark.parametrize("prefix", ["", "ab_", "session_token_for_the_user_"])
@pytest.mark.parametrize(
    ("alphabet", "length"),
    [
        (string.ascii_letters, 24),
        (string.ascii_letters + string.digits + "_-", 22),
        (string.ascii_uppercase + "234567", 26),
        (string.ascii_lowercase, 24),
        (string.hexdigits[:16], 16),
    ],
)
def test_random_text_is_no_name(prefix, alphabet, length):
    draw = random.Random(0).choices
    tokens = [prefix + "".join(draw(alphabet, k=length)) for _ in range(200)]
    assert list(filter(is_name, tokens)) == []


@pytest.mark.parametrize(
    ("route", "spelled"),
    [
        (("a", f"[{TOKEN!r}]", "['loss']", "[*]", "[3]"), "a[<hidden>]['loss'][*][3]"),
        (("a", f".{TOKEN}", ".my pass, (1)", ".<locals>"), "a.<hidden>.<hidden>.<locals>"),
        (("f", f".<closure>.{TOKEN}", ".layers[*]"), "f.<closure>.<hidden>.layers[*]"),
        (("a", f".get_layer({TOKEN!r})"), "a.get_layer(<hidden>)"),
        (("a", ".get_layer('conv-1')"), "a.get_layer('conv-1')"),
        (('logging.getLogger("it\'s me")',), "logging.getLogger(<hidden>)"),
        ((f"<registered f.<locals>.{TOKEN}>",), "<registered f.<locals>.<hidden>>"),
        ((f"module.{TOKEN}",), "module.<hidden>"),
    ],
)
def test_a_path_hides_each_step_that_is_no_name(route, spelled):
    assert paths.spell([route]) == spelled
    assert paths.covers_routes([spelled], [route])
    assert paths.covers_routes(["".join(route)], [route])


@pytest.mark.parametrize("holder", ["kept[<hidden>]", "kept.<hidden>"])
def test_a_leak_under_a_token_is_found_and_the_token_is_written_nowhere(holder, capsys, caplog):
    pytest.importorskip("plotly")
    kept = {TOKEN: []} if "[" in holder else SimpleNamespace(**{TOKEN: []})
    with warnings.catch_warnings(record=True) as heard, memguard.watch({}, log_dir="logs") as guard:
        warnings.simplefilter("always")
        for _ in guard.epochs(range(8)):
            assert len("xk_9fQ2vLz7TbW4mHd8")  # xk_9fQ2vLz7TbW4mHd8
            if "[" in holder:
                kept[TOKEN].append(bytearray(MIB))
            else:
                getattr(kept, TOKEN).append(bytearray(MIB))

    assert [finding.holder for finding in guard.report.findings] == [holder]
    written = [str(heard[0].message), caplog.text, *capsys.readouterr(), str(memguard.snapshot())]
    written += [guard.report.to_html(), *(file.read_text() for file in Path("logs").glob("*/*"))]
    assert not [text for text in written if TOKEN[3:] in text]


def test_holders_with_hidden_names_are_added_up():
    kept = SimpleNamespace(**{TOKEN + end: bytearray(8 * MIB) for end in "ab"})  # noqa: F841
    (holder,) = [each for each in memguard.snapshot().holders if each.path == "kept.<hidden>"]
    assert holder.bytes == pytest.approx(16 * MIB, rel=0.01)


def test_a_quoted_error_keeps_its_words_and_loses_its_secrets(monkeypatch):
    monkeypatch.delenv("MEMGUARD_STRICT")
    error = RuntimeError(
        f"can't use key={TOKEN} or 'open sesame' at https://me:pw@host/x: {TOKEN}."
    )
    with pytest.warns(memguard.MemGuardWarning) as heard:
        Faults().note("logging", error)
    assert "can't use <hidden> or <hidden> at <hidden>: <hidden>." in str(heard[0].message)
