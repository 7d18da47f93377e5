"""A spilled tensor behaves as before, and a tensor with an unseen alias is not spilled."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch

from memguard.fixes.spill import segments, tensors
from tests.fixes.spill_support import on_disk, spill

pytestmark = pytest.mark.recent_torch


def values():
    return torch.arange(4096.0).reshape(64, 64).clone()


def saved(obj):
    buffer = io.BytesIO()
    torch.save(obj, buffer)
    return buffer.getvalue()


def inference_view():
    with torch.inference_mode():
        return values()[3:]


@pytest.mark.parametrize(
    "make",
    [
        values,
        inference_view,
        lambda: values().t(),
        lambda: values()[:, 0],
        lambda: values()[:, 0].detach(),
        lambda: values()[5].expand(7, 64),
        lambda: values().bfloat16(),
        lambda: values() > 7,
        lambda: torch.complex(values(), values()).conj().detach(),
        lambda: values().add_(1),
        lambda: torch.load(io.BytesIO(saved(values()))),
        lambda: torch.nn.Parameter(values(), requires_grad=False),
    ],
)
def test_values_layout_and_saved_bytes_are_kept(make):
    kept, twin = [make()], make()
    identity = id(kept[0])

    assert spill(kept).applied

    (tensor,) = kept
    assert on_disk(tensor)
    assert id(tensor) == identity
    assert torch.equal(tensor, twin)
    assert (tensor.stride(), tensor.is_conj()) == (twin.stride(), twin.is_conj())
    assert tensor.is_inference() == twin.is_inference()
    assert tensor.is_inference() or tensor._version == twin._version
    assert saved(tensor) == saved(twin)


@pytest.mark.parametrize(
    "use",
    [
        copy.deepcopy,
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: t.share_memory_(),
        lambda t: t.mul_(2),
        lambda t: torch.cat([t, t]),
        lambda t: torch.from_numpy(t.numpy()),
        lambda t: t @ t.t(),
        lambda t: torch.autograd.grad((t.requires_grad_() ** 2).sum(), t)[0],
    ],
)
def test_later_uses_give_the_same_result(use):
    kept = [torch.ones(1027, dtype=torch.uint8), values().sin()]
    spill(kept)

    assert on_disk(kept[1])
    assert kept[1].data_ptr() % 64 == 0
    assert torch.equal(use(kept[1]), use(values().sin()))


def test_views_of_one_storage_move_once_and_stay_aliases():
    kept = list(values().split(16))
    kept += [kept[0]._base, kept[1].detach()]

    attempt = spill(kept)

    assert attempt.note.startswith("moved 6 tensors (16.0 KiB) to ")
    kept[1].zero_()
    assert not kept[4][16:32].any()
    assert not kept[5].any()


def test_a_bare_tensor_moves_while_other_threads_wait(monkeypatch):
    monkeypatch.setattr(tensors, "_other_threads_wait", lambda: True)
    tensor = values()

    assert spill(tensor).applied
    assert on_disk(tensor)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "grow",
    [
        lambda t: t.resize_(99, 64)[64:].zero_(),
        lambda t: torch.cat([values(), values()], out=t),
        lambda t: t.untyped_storage().resize_(1 << 20),
    ],
)
def test_a_spilled_tensor_can_grow(grow):
    kept, twin = [values()], values()
    assert spill(kept).applied

    grow(kept[0])
    grow(twin)

    assert torch.equal(kept[0], twin)
    assert not on_disk(kept[0])


@pytest.mark.parametrize(
    "alias",
    [
        lambda t: t.numpy(),
        lambda t: t[1:],
        lambda t: t.detach(),
        torch.utils.dlpack.to_dlpack,
        np.from_dlpack,
        lambda t: t * torch.ones(1, requires_grad=True),
    ],
)
def test_a_tensor_with_an_alias_elsewhere_stays(alias):
    kept = [values()]
    elsewhere = alias(kept[0])

    assert spill(kept).note == "left alone 1 tensor also referred to from elsewhere"
    del elsewhere
    assert spill(kept).applied


def test_a_view_whose_hidden_base_is_exported_stays():
    kept = [values()[1:]]
    exported = np.from_dlpack(kept[0]._base)

    assert not spill(kept).applied
    assert exported[1, 0] == 64


def test_the_tensor_behind_an_array_stays():
    array = values().numpy()

    assert not spill([array.base]).applied
    assert array[1, 0] == 64


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        raise AssertionError("user code ran")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.from_numpy(np.ones(4096)), "in shared, pinned or borrowed memory"),
        (lambda: values().share_memory_(), "in shared, pinned or borrowed memory"),
        (lambda: values()._lazy_clone(), "in shared, pinned or borrowed memory"),
        (lambda: values().requires_grad_(), "with requires_grad"),
        (lambda: values().requires_grad_() * 2, "with requires_grad"),
        (lambda: values().to("meta"), "on a device other than the cpu"),
        (lambda: values().to_sparse(), "of a subclass or a special layout"),
        (lambda: values().as_subclass(Subclass), "of a subclass or a special layout"),
    ],
)
def test_what_cannot_move_is_named(make, reason):
    attempt = spill([make()])

    assert not attempt.applied
    assert attempt.note == f"left alone 1 tensor {reason}"


def test_a_tensor_that_another_thread_works_on_stays():
    kept = [values()]
    started, done = threading.Event(), threading.Event()

    def work(tensor):
        started.set()
        while not done.is_set():
            tensor.add_(0)

    thread = threading.Thread(target=work, args=(kept[0],))
    thread.start()
    started.wait()
    try:
        assert not any(spill(kept).applied for _ in range(20))
    finally:
        done.set()
        thread.join()


def test_an_edit_made_while_the_file_is_written_is_not_lost(monkeypatch):
    kept = [values(), values()]
    monkeypatch.setattr(segments.os, "fsync", lambda _: kept[0].fill_(7))

    attempt = spill(kept)

    assert attempt.note.endswith("left alone 1 tensor in use by another thread")
    assert (kept[0] == 7).all()
    assert on_disk(kept[1])


def test_protected_storages_and_objects_stay():
    kept = [values(), values(), [values()]]

    attempt = spill(kept, addresses=[kept[0].data_ptr()], objects=[id(kept[1]), id(kept[2])])

    assert attempt.note == "left alone 1 tensor in use by the run, objects in use by the run"


def test_torch_function_modes_see_nothing():
    class Forbidding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *args, **kwargs):
            raise AssertionError("user code ran")

    kept = [values(), values().numpy()]
    with Forbidding():
        attempt = spill(kept)

    assert attempt.note.startswith("moved 1 tensor and 1 array")


def test_a_torch_that_cannot_exchange_storages_is_declined(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")

    assert "this version of torch" in spill([values()]).note


def test_arrays_from_numpy_calls_move_only_when_nothing_else_reads_the_storage():
    live, source = values(), np.ones(4096)
    kept = [values()[1:].numpy().T, live.numpy(), torch.from_numpy(source).numpy()]
    kept.append(values().numpy())
    handle = kept[3].base.untyped_storage()

    spill(kept)

    assert [on_disk(array) for array in kept] == [True, False, False, False]
    assert np.array_equal(kept[0], values()[1:].numpy().T)
    assert handle.data_ptr() == kept[3].ctypes.data
