"""`product.c` as an autograd function. It is compiled when first needed, in about a second."""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_FLAGS = "-O2 -shared -fPIC -fopenmp -fno-strict-aliasing"
_VECTOR_FLAGS = {64: "-mavx512bw -mavx512vl", 32: "-mavx2 -mfma"}  # by the bytes in a vector
_DTYPE_FLAGS = {torch.float32: "", torch.bfloat16: "-mavx512bf16 -DBFLOAT16", torch.int16: "-DFIXED_POINT"}
_LANES = 32
_ROWS_IN_CACHE = {torch.float32: 64, torch.bfloat16: 256, torch.int16: 192}
_COUNTS = "images positions channels rows terms outputs folded sorts stride slice threads room moves"


class _Unit(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in _COUNTS.split()),
        ("move", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
    ]


def is_available(dtype: torch.dtype) -> bool:
    """Say whether this machine has the instructions, and a C compiler that knows them."""
    has = torch.cpu._is_avx512_bf16_supported if dtype == torch.bfloat16 else torch.cpu._is_avx2_supported
    return has() and _library(dtype) is not None


def stored_as(dtype: torch.dtype) -> torch.dtype:
    """Give the type of the images and the results, where the products multiply this one."""
    return dtype if dtype.is_floating_point else torch.float32


def fixed_point_pays() -> bool:
    """AVX-512 multiplies float32 as fast as AVX2 does int16."""
    return torch.cpu._is_avx2_supported() and not torch.cpu._is_avx512_supported()


def _vector_bytes(dtype: torch.dtype) -> int:
    return 64 if dtype != torch.int16 and torch.cpu._is_avx512_supported() else 32


@cache
def _library(dtype: torch.dtype) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, target = Path(__file__).with_suffix(".c"), str(Path(folder) / "product.so")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = [*_FLAGS.split(), *_VECTOR_FLAGS[_vector_bytes(dtype)].split(), *_DTYPE_FLAGS[dtype].split()]
        command = [*compiler, *flags, str(source), "-o", target]
        try:
            subprocess.run(command, check=True, capture_output=True)
            library = ctypes.CDLL(target)
        except (OSError, subprocess.CalledProcessError) as error:
            logging.getLogger(__name__).info("Training without the C kernel: %s", error)
            return None
    library.room.restype = ctypes.c_int64
    return library


class Product:
    """`gather(activate(x + offset)) @ matrix.T`, and the mean of the gathered rows, for one size of image.

    Args:
        sources: [rows, terms]: which of an image's entries each term reads, or -1 for a zero. None twice.
        positions, channels: The image's shape, channels last.
        folded: How many leading channels the activation takes the absolute value of.
        sorts: Whether the activation is MaxMin instead.
        dtype: What the products multiply: float32, bfloat16, or int16, to which float32 images are rounded.
    """

    def __init__(
        self, sources: Tensor, positions: int, channels: int, folded: int, sorts: bool, dtype: torch.dtype
    ) -> None:
        rows, terms = sources.shape
        stride = _padded(terms) + _LANES  # rows a power of two apart would share their places in the cache
        self.library, self.dtype = _library(dtype), stored_as(dtype)
        self._moves = _moves(sources, stride, _vector_bytes(dtype) // self.dtype.itemsize)
        self.shape = {"positions": positions, "channels": channels, "rows": rows, "terms": terms}
        self._settings = {"folded": folded, "sorts": sorts, "stride": stride, "moves": len(self._moves)}
        self._settings["slice"] = max(1, _ROWS_IN_CACHE[dtype] // rows)

    def __call__(self, x: Tensor, offset: Tensor | None, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """`x` is [images, positions, channels]. Without an `offset` there is no activation."""
        positions, channels, _, terms = self.shape.values()
        fits = x.shape[1:] == (positions, channels) and matrix.shape[1:] == (terms,)
        if not (fits and x.is_cpu and x.dtype == self.dtype) or (
            offset is not None and (offset.shape, offset.dtype) != ((channels,), torch.float32)
        ):
            raise ValueError(f"This product was planned for {self.shape}, in {self.dtype} on a CPU")
        return _Function.apply(self, x.contiguous(), None if offset is None else offset.contiguous(), matrix)

    def unit(self, images: int, outputs: int) -> _Unit:
        threads = torch.get_num_threads()
        unit = _Unit(images=images, outputs=outputs, threads=threads, **self.shape, **self._settings)
        unit.room = self.library.room(ctypes.byref(unit))
        unit.held = torch.zeros(threads, unit.room, dtype=self.dtype)
        unit.move, unit.scratch = self._moves.data_ptr(), unit.held.data_ptr()
        return unit


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Product, x: Tensor, offset: Tensor | None, matrix: Tensor
    ) -> tuple[Tensor, Tensor]:
        unit, matrix = product.unit(len(x), len(matrix)), matrix.to(x.dtype).contiguous()
        out, sums = x.new_empty(len(x), unit.rows, unit.outputs), torch.zeros(unit.threads, unit.stride)
        _call(product.library.forward, unit, x, offset, matrix.T.contiguous(), *_rooms(unit), out, sums)
        ctx.product = product
        ctx.save_for_backward(x, offset, matrix)
        return out, sums.sum(0)[: unit.terms] / (len(x) * unit.rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, mean_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, offset, matrix = ctx.saved_tensors
        unit = ctx.product.unit(len(x), len(matrix))
        x_grad = torch.empty_like(x) if any(ctx.needs_input_grad[1:3]) else None
        offset_grad = torch.zeros(unit.threads, unit.channels)
        matrix_grad = torch.zeros(unit.threads, _padded(unit.outputs), _padded(unit.terms))
        given = (x, offset, matrix, *_rooms(unit), grad.contiguous(), mean_grad / (len(x) * unit.rows))
        _call(ctx.product.library.backward, unit, *given, x_grad, offset_grad, matrix_grad)
        matrix_grad = sum(matrix_grad[1:], matrix_grad[0])[: unit.outputs, : unit.terms]
        return None, x_grad, None if offset is None else offset_grad.sum(0), matrix_grad


def _call(function: Any, unit: _Unit, *tensors: Tensor | None) -> None:
    pointers = (None if tensor is None else ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)
    function(ctypes.byref(unit), *pointers)


def _padded(count: int) -> int:
    return -(-count // _LANES) * _LANES


def _rooms(unit: _Unit) -> Tensor:
    """Give room for the matrix once it is rounded, and once it is packed."""
    return torch.empty(2, _padded(unit.outputs), _padded(unit.terms), dtype=unit.held.dtype)


def _moves(sources: Tensor, stride: int, longest: int) -> Tensor:
    """Group neighbouring entries into rows of (source, target, length), none longer than `longest`."""
    row, term = (sources >= 0).nonzero().T
    source, target = sources[row, term], row * stride + term
    index, opens = torch.arange(len(source)), torch.ones(len(source), dtype=torch.bool)
    opens[1:] = (source.diff() != 1) | (target.diff() != 1)
    starts = index[(index - (index * opens).cummax(0).values) % longest == 0]
    lengths = starts.diff(append=torch.tensor([len(source)]))
    return torch.stack([source[starts], target[starts], lengths], 1).int()
