"""Kernels in C, for float32 on x86-64 Linux. They are compiled once for each machine, and all have twins in torch."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_FOLDER = Path(__file__).parent
_FLAGS = [
    *("-O2", "-ftree-vectorize", "-march=native", "-mprefer-vector-width=512", "-fopenmp", "-shared", "-fPIC"),
    *("-fno-math-errno", "-fno-trapping-math"),  # Neither changes a result, and NaN still spreads.
]
_SIGNATURE = re.compile(r"^void (\w+)\((.*?)\)", re.MULTILINE | re.DOTALL)
_HELD = {"float": torch.float32, "long": torch.int64}
_listener: ContextVar[Callable[[Callable[..., Any]], None] | None] = ContextVar("listener", default=None)


class _Library:
    def __init__(self, path: Path, source: str) -> None:
        library = ctypes.CDLL(str(path))
        self.on_intel = bool(library.is_intel())
        self.functions: dict[str, tuple[Any, list[tuple[int, torch.dtype]]]] = {}
        for name, parameters in _SIGNATURE.findall(source):
            kinds = re.findall(r"(float|long) (\*?)", parameters)
            function = getattr(library, name)
            function.argtypes = [ctypes.c_void_p if star else getattr(ctypes, f"c_{kind}") for kind, star in kinds]
            self.functions[name] = function, [(at, _HELD[kind]) for at, (kind, star) in enumerate(kinds) if star]


def serve(tensor: Tensor) -> bool:
    """Whether they can compute with this."""
    return tensor.is_cpu and tensor.dtype is torch.float32 and tensor.numel() > 0 and isinstance(_load(), _Library)


def obstacle() -> str | None:
    """Why they could not be made, on a kind of machine that could have them."""
    return found if isinstance(found := _load(), str) else None


def on_intel() -> bool:
    return isinstance(library := _load(), _Library) and library.on_intel


def call(name: str, *arguments: Any) -> None:
    """A pointer takes None, or a tensor that is contiguous."""
    library, plain = _load(), list(arguments)
    assert isinstance(library, _Library)
    function, pointers = library.functions[name]
    for place, dtype in pointers:
        if (tensor := arguments[place]) is not None:
            assert tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous(), (name, place)
            plain[place] = tensor.data_ptr()
    function(*plain)
    if listener := _listener.get():
        listener(lambda _alive=arguments: function(*plain))


@contextmanager
def overheard(listener: Callable[[Callable[..., Any]], None]) -> Iterator[None]:
    """The listener is given each call, to make again."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@functools.cache
def _load() -> _Library | str | None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return None
    source = "".join(path.read_text() for path in sorted(_FOLDER.glob("*.[ch]")))
    compiler = [*shlex.split(os.environ.get("CC") or "gcc"), *_FLAGS]
    try:
        # Its macros name the compiler's version and the processor's features. Machines may share one home folder.
        identity = f"{compiler}{source}{_run(*compiler, '-E', '-dM', '-x', 'c', os.devnull)}"
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollick")
        path = cache / f"kernels-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.so"
        if not path.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                built = Path(folder, path.name)
                _run(*compiler, *map(str, sorted(_FOLDER.glob("*.c"))), "-o", str(built), "-lm")
                built.replace(path)
        return _Library(path, source)
    except subprocess.CalledProcessError as error:
        return next((line for line in error.stderr.splitlines() if "error" in line), f"{compiler[0]} failed")
    except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
        return str(error)


def _run(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True, timeout=300).stdout
