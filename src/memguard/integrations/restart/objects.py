"""How each kind of object is looked into, and how what it held is put back."""

from __future__ import annotations

import ctypes
import functools
import inspect
import io
import os
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from memguard.integrations.restart.marks import is_of, is_plain_tensor, is_scalar
from memguard.interpreter.introspect import (
    class_dict,
    class_module,
    class_name,
    class_package,
    filled,
    instance_dict,
    is_a,
    mro,
    own_attributes,
    slots,
)
from memguard.measure.user_code import is_user_class, is_user_file
from memguard.measure.walk.frame_locals import read_locals
from memguard.measure.walk.tracked import instances_of

# Classes that belong to a process and not to the run. The new one's set-up makes its own.
_MACHINERY = re.compile(
    r"""(memguard|tqdm|rich|loguru|psutil|filelock|fsspec|h5py|lmdb|matplotlib|IPython|_?pytest
    |wandb|mlflow|clearml|comet_ml|neptune|aim|tensorboardX?|optuna|ray|hydra|jsonargparse|click
    |_?csv|requests|urllib3|httpx|grpc|sqlalchemy|jax|jaxlib|tensorflow|tf_keras|deepspeed
    |torch\.(utils\.tensorboard|utils\.data\.dataloader\._\w+|profiler|_dynamo|_inductor|jit)
    |torch\.(distributed|nn\.parallel)
    |accelerate\.(state|tracking)
    |keras(?!\.src\.callbacks\.(?!progbar|tensorboard|callback_list))
    |transformers\.(trainer|integrations|tokenization\w*|utils\.notebook|\w+\.ProgressCallback)
    |(lightning\.pytorch|pytorch_lightning|lightning[._]fabric)
     \.(trainer\.trainer|fabric|cli|strategies|loggers|loops|plugins|profilers|tuner
       |callbacks\.(progress|timer))
    )\b""",
    re.VERBOSE,
)
_STANDARD_RECORDS = re.compile(r"\w+\.\w*Namespace|queue\.\w*Queue|collections\.\w+")
_WRAPPED = ("_modules", "_parameters", "_buffers", "training")  # of a wrapper of a module
_TABLES = ("pandas", "polars", "pyarrow", "scipy", "PIL")  # compared whole, and replaced whole
_MOST_MEMBERS = 2000  # a longer container is data, and is compared whole
_FEW = 16  # entries. More are a dataset
_CONTAINERS = (list, tuple, deque, dict, set, frozenset)


class Copy(NamedTuple):
    """A tensor's values, as opposed to the tensor."""

    tensor: Any


class Access(NamedTuple):
    """For an object that is compared whole, and put back in place."""

    get: Callable[[Any], object]
    put: Callable[[Any, Any], object]


def is_machinery(cls: type) -> bool:
    return any(_is_listed(class_module(base), class_name(base)) for base in mro(cls))


@functools.lru_cache(maxsize=1024)
def _is_listed(module: str, name: str) -> bool:
    return _MACHINERY.match(f"{module}.{name}") is not None


def instances_named(*paths: str) -> list[Any]:
    """Of those of the classes that have been imported."""
    names = (path.rpartition(".") for path in paths)
    classes = (instance_dict(sys.modules.get(module)).get(name) for module, _, name in names)
    return [each for cls in classes if cls for each in instances_of(cls)]


def is_container(obj: object) -> bool:
    return issubclass(type(obj), _CONTAINERS)


def is_iterator(obj: object) -> bool:
    """One whose position is not in attributes that could be put back."""
    cls = type(obj)
    is_opaque = class_package(cls) in sys.stdlib_module_names or is_machinery(cls)
    return is_opaque and issubclass(cls, Iterator)


def is_data(obj: Any) -> bool:
    """Whether it is only compared, and replaced by a copy if it has changed."""
    package = class_package(type(obj))
    is_array = package in ("jax", "jaxlib", "tensorflow") and hasattr(type(obj), "shape")
    is_buffer = type(obj) in (bytearray, io.StringIO, io.BytesIO) or package == "array"
    return is_array or is_buffer or package in _TABLES


def is_resource(value: Any) -> bool:
    """Whether the new process does as well with what its own set-up leaves in this place."""
    if issubclass(type(value), io.IOBase):
        return bool(value.closed or value.writable())
    if is_container(value):
        return all(map(is_resource, value.values() if is_a(value, dict) else value))
    if type(value) in (FunctionType, MethodType):
        return not is_user_file(getattr(value, "__code__", is_resource.__code__).co_filename)
    if any(hasattr(type(value), name) for name in ("dtype", "variables")):  # it holds numbers
        return False
    is_closable = is_machinery(type(value)) or hasattr(type(value), "close")
    return is_a(value, ModuleType) or (is_closable and not is_iterator(value))


def members(obj: Any, assigned: Collection[str]) -> dict[Any, object] | None:
    """Its variables, attributes or entries. None if it is not looked into.

    ``assigned`` has the names of the attributes that the program's source assigns to.
    """
    cls = type(obj)
    if is_container(obj):
        return _entries(obj)
    if cls is FrameType:
        is_function = obj.f_code.co_flags & inspect.CO_OPTIMIZED
        return read_locals(obj) if is_function else public(obj.f_locals)
    if cls is CellType:
        with suppress(ValueError):
            return {"cell_contents": obj.cell_contents}
        return {}
    if cls is FunctionType and is_user_file(obj.__code__.co_filename):
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        return {"__defaults__": obj.__defaults__, **dict(cells), **own_attributes(obj)}
    if _is_shared_number(obj):
        return {"value": obj.value}
    if cls is MethodType:
        return {"__self__": obj.__self__}
    if cls is functools.partial:
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    if is_a(obj, type):
        return (
            {"__bases__": obj.__bases__, **public(class_dict(obj))} if is_user_class(obj) else None
        )
    is_record = _STANDARD_RECORDS.fullmatch(f"{class_module(cls)}.{class_name(cls)}")
    if class_package(cls) in sys.stdlib_module_names and not is_record:
        return None
    attributes = {**own_attributes(obj), **dict(filled(obj, slots(cls)))}
    if is_machinery(cls):
        return _beside_machinery(obj, attributes, assigned)
    if is_of(obj, "torch.utils.data", "DataLoader"):
        attributes.pop("_iterator", None)  # see ``workers``
    return None if is_data(obj) else attributes | {"__class__": cls}


def public(namespace: Any) -> dict[Any, object]:
    return {name: value for name, value in list(namespace.items()) if str(name)[:2] != "__"}


def has_names(container: Any) -> bool:
    """Any other dict is gone through by position, since its keys may be objects or their ids."""
    return is_a(container, dict) and all(type(key) is str for key in container)


def _entries(container: Any) -> dict[Any, object] | None:
    if len(container) > _MOST_MEMBERS or isinstance(container, set | frozenset):
        return None
    if has_names(container):
        return dict(container.items()) or None
    values = list(container.values() if is_a(container, dict) else container)
    # These may hold the time, which only a comparison one by one allows for.
    may_be_stamped = is_a(container, dict) or any(map(_may_be_a_path, values))
    is_whole = all(map(is_scalar, values)) and not (may_be_stamped and 0 < len(values) <= _FEW)
    return None if is_whole else dict(enumerate(values))


def _may_be_a_path(value: Any) -> bool:
    return is_a(value, PurePath) or (type(value) is str and os.sep in value)


def _beside_machinery(
    obj: Any, attributes: dict[str, object], assigned: Collection[str]
) -> dict[Any, object]:
    """What a program adds to a framework's object, and the weights that it holds."""
    is_keras = any(class_package(base) == "keras" for base in mro(type(obj)))
    names = list(assigned) if is_keras or is_user_class(type(obj)) else []
    names += _WRAPPED if not is_keras and is_of(obj, "torch.nn", "Module") else ()
    found: dict[Any, object] = {name: attributes[name] for name in names if name in attributes}
    if is_keras or is_of(obj, "tensorflow.python.ops.stateful_random_ops", "Generator"):
        with suppress(AttributeError, TypeError):
            found.update(enumerate(obj.variables if hasattr(obj, "variables") else [obj.state]))
    return found


def assign(owner: Any, name: Any, *value: object) -> None:
    """Set a variable, an attribute or an entry, past any ``__setattr__``. With no value, delete."""
    if type(owner) is FrameType:
        _assign_local(owner, name, value[0] if value else None)
    elif is_a(owner, dict):
        owner[name if type(name) is str else list(owner)[name]] = value[0]
    elif is_a(owner, type):
        (type.__setattr__ if value else type.__delattr__)(owner, name, *value)
    elif _is_shared_number(owner):
        owner.value = value[0]
    elif type(owner) is CellType or name == "__class__" or name in slots(type(owner)):
        (object.__setattr__ if value else object.__delattr__)(owner, name, *value)
    elif value:
        instance_dict(owner)[name] = value[0]
    else:
        instance_dict(owner).pop(name, None)


def _assign_local(frame: FrameType, name: str, value: object) -> None:
    variables = frame.f_locals
    variables[name] = value
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        if sys.gettrace() is None:  # or this copy of the variables would keep them all alive
            variables.clear()


def refill(container: Any, entries: Any) -> None:
    """``entries`` is a list: of pairs, for a dict."""
    container.clear()
    if is_a(container, dict):
        for key, value in entries:
            container[key] = value
    else:
        (container.update if is_a(container, set) else container.extend)(entries)


def access_to(obj: Any, *, is_saved: bool) -> Access | None:
    """``is_saved`` says that its values are in the framework's checkpoint."""
    cls = type(obj)
    if is_of(obj, "torch", "Tensor"):
        return Access(functools.partial(_get_tensor, with_values=not is_saved), _put_tensor)
    if is_saved or is_a(obj, type):
        return None
    if is_of(obj, "numpy", "ndarray"):
        return Access(lambda array: array.view(), lambda array, old: array.__setitem__(..., old))
    if access := access_to_generator(obj):
        return access
    if _is_shared(obj) and not _is_shared_number(obj):
        return Access(_get_shared, _put_shared)
    if is_machinery(cls) and hasattr(cls, "assign") and hasattr(cls, "numpy"):
        return Access(cls.numpy, cls.assign)
    if all(hasattr(cls, name) for name in ("__iter__", "state_dict", "load_state_dict")):
        is_loader = not is_of(obj, "torch.nn", "Module") and class_package(cls) != "accelerate"
        return Access(cls.state_dict, cls.load_state_dict) if is_loader else None
    return None


def access_to_generator(obj: object) -> Access | None:
    """None unless it is a generator of random numbers."""
    cls: Any = type(obj)
    if is_a(obj, random.Random) and cls is not random.SystemRandom:
        return Access(cls.getstate, cls.setstate)
    if is_of(obj, "numpy.random", "Generator"):
        return Access(_get_numpy_generator, _put_numpy_generator)
    if is_of(obj, "numpy.random", "RandomState"):
        return Access(functools.partial(cls.get_state, legacy=False), cls.set_state)
    if is_of(obj, "torch", "Generator"):
        return Access(cls.get_state, cls.set_state)
    return None


def _get_numpy_generator(generator: Any) -> object:
    bits = generator.bit_generator
    return bits.state, getattr(getattr(bits, "seed_seq", None), "n_children_spawned", 0)


def _put_numpy_generator(generator: Any, old: Any) -> None:
    generator.bit_generator.state, children = old
    if children:
        seeds = generator.bit_generator.seed_seq
        seeds.spawn(children - seeds.n_children_spawned)


def _get_tensor(tensor: Any, *, with_values: bool) -> object:
    is_lazy = hasattr(tensor, "materialize")
    gradient = tensor.grad if tensor.is_leaf and is_plain_tensor(tensor) else None
    return (
        Copy(tensor) if with_values and not is_lazy else None,
        None if is_lazy else tuple(tensor.shape),
        tensor.requires_grad,
        None if gradient is None else Copy(gradient),
    )


def _put_tensor(tensor: Any, old: Any) -> None:
    values, shape, requires_grad, gradient = old
    if hasattr(tensor, "materialize"):
        tensor.materialize(shape)
    elif tuple(tensor.shape) != shape:
        tensor.data = tensor.new_empty(shape)
    if values is not None:
        tensor.data.copy_(values)
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad).grad = gradient


def _is_shared(obj: object) -> bool:
    """A ``Value`` or an ``Array`` of multiprocessing's, by which a dataset tells its workers."""
    is_raw = "_wrapper" in instance_dict(obj) and "_ctypes" in map(class_package, mro(type(obj)))
    return is_raw or is_of(obj, "multiprocessing.sharedctypes", "SynchronizedBase")


def _is_shared_number(obj: object) -> bool:
    return _is_shared(obj) and not issubclass(type(_raw(obj)), ctypes.Array | ctypes.Structure)


def _raw(shared: Any) -> Any:
    return shared.get_obj() if hasattr(shared, "get_obj") else shared


def _get_shared(shared: Any) -> object:
    """Whoever shares a large one has NumPy, whose view needs no room."""
    numpy = sys.modules.get("numpy")
    return numpy.frombuffer(_raw(shared), "u1") if numpy else bytes(_raw(shared))


def _put_shared(shared: Any, old: Any) -> None:
    memoryview(_raw(shared)).cast("B")[:] = old
