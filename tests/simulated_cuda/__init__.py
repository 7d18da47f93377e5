"""A simulated ``cuda`` device for the CPU build of torch.

Tensors, storages, autograd, ``OutOfMemoryError``, the Python code of ``torch.cuda`` and Lightning's
GPU accelerator are the real ones. Operators run on the CPU, and the caching allocator is an
imitation. ``docs/platforms.md`` lists what is left out.

A card's memory costs nothing until it is written, so take large tensors from ``torch.empty``,
``ones`` or ``clone``. A fill of over 8 MiB and a copy of over 64 MiB within devices are dropped,
which leaves the values undefined.
"""

import atexit
import sys
import time

from . import library
from .library import obstacle

__all__ = ["install", "is_installed", "obstacle", "set_capacity"]

_library = None


def install(cards=1):
    """Gives this process cards of 80 GiB. The first call ever compiles for about half a minute."""
    global _library
    if "torch" in sys.modules:
        # As it is imported, torch looks for CUDA and remembers that there is none.
        raise RuntimeError("install the simulated device before importing torch")
    _library = library.load(cards)

    from .bindings import bind

    bind(_library, cards)
    # Without a moment for autograd's device thread to finish, a program that ends straight after
    # a backward pass often aborts as it exits.
    atexit.register(time.sleep, 0.05)


def is_installed():
    return _library is not None


def set_capacity(size, device=0):
    _library.set_capacity(device, int(size))
