"""Memory maps of the arrays inside an .npz, for which `numpy.load` ignores `mmap_mode`."""

import math
import mmap
import struct
import zipfile
from pathlib import Path

import numpy as np

from ..errors import InputError
from .readers.npz import open_npz, read_header

# A zip member's local header ends with the lengths of the two fields between it and the content.
_LOCAL_HEADER = struct.Struct("<26xHH")


def map_array(path: Path, name: str, *, random_access: bool = False) -> np.ndarray:
    """A read-only array whose pages the system loads on demand and can drop again."""
    with open_npz(path) as archive, path.open("rb") as file:
        assert archive.zip is not None
        member = archive.zip.getinfo(f"{name}.npy")
        if member.compress_type != zipfile.ZIP_STORED:
            raise InputError(
                f"{path} is compressed, so it cannot be memory-mapped. Save it uncompressed: "
                "numpy.savez(new_path, **numpy.load(path))."
            )
        file.seek(member.header_offset)
        start = file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
        shape, is_fortran, dtype = read_header(file, name)
        offset = file.tell()
        if offset + math.prod(shape) * dtype.itemsize > start + member.file_size:
            raise ValueError(f"{name!r} is cut short")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if random_access and hasattr(mmap, "MADV_RANDOM"):
            mapping.madvise(mmap.MADV_RANDOM)  # Read-ahead would fetch dozens of images for each one used.
        values = np.frombuffer(mapping, dtype, math.prod(shape), offset)
        return values.reshape(shape, order="F" if is_fortran else "C")
