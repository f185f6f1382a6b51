"""An unpickler for plain containers and uint8 arrays, which can run no code.

Arrays are rebuilt from their bytes by stand-ins, so a file cannot reach NumPy's constructors either.
"""

import io
import pickle
from typing import Any

import numpy as np


class _ByteType:
    def __init__(self, code: str, *_: object) -> None:
        if code != "u1":
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}, not uint8")

    def __setstate__(self, _: object) -> None:
        """Single bytes have no byte order to restore."""


class _Array:
    values: np.ndarray

    def __init__(self, *_: object) -> None:
        """The content arrives in `__setstate__`."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, _, is_fortran, content = state
        self.values = _from_buffer(_as_bytes(content), None, shape, "F" if is_fortran else "C")


def _as_bytes(content: str | bytes, _encoding: str = "latin1") -> bytes:
    return content.encode("latin1") if isinstance(content, str) else content


def _from_buffer(content: bytes, _dtype: object, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(content, np.uint8).reshape(shape, order=order)


_STAND_INS = {
    "_codecs.encode": _as_bytes,
    "numpy.dtype": _ByteType,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.numeric._frombuffer": _from_buffer,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return _STAND_INS[key]


def load_dict(content: bytes) -> dict[str, Any]:
    loaded = _Unpickler(io.BytesIO(content), encoding="latin1").load()
    return {
        _as_bytes(key).decode("latin1"): value.values if isinstance(value, _Array) else value
        for key, value in loaded.items()
    }
