"""The CUDA device of the ``gpu`` tests: a real one if there is one, or else the simulated one."""

from importlib.util import find_spec

from tests import simulated_cuda


def provide_cuda():
    """Call it before torch is imported, in any program that a ``gpu`` test starts too."""
    # Only the CPU build of torch takes the simulated device, so it never hides a usable real one.
    if not simulated_cuda.is_installed() and simulated_cuda.obstacle() is None:
        simulated_cuda.install()


def has_cuda():
    if find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def why_no_cuda():
    advice = simulated_cuda.obstacle() or "pytest --gpu simulates one"
    return f"no CUDA device, and {advice}"


def describe_cuda():
    if simulated_cuda.is_installed():
        return "simulated CUDA device"
    return "real CUDA device" if has_cuda() else why_no_cuda()
