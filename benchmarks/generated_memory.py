"""Measure the memory that a generated set adds and the system cannot reclaim (Linux's RssAnon).

    python benchmarks/generated_memory.py                    # 5M images
    python benchmarks/generated_memory.py --stored 50000000  # 5M drawn from 50M

The images are a hole in a sparse file, so only the labels take disk space.
"""

import argparse
import multiprocessing
import tempfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import torch

from timm_lipshift.data import Batches, GeneratedSet, ImageSet

CLASSES = 10
LIMIT_MB = 1000


def write_sparse_set(path: Path, count: int) -> None:
    """A class-sorted .npz of black 32x32 images. The image checksum is wrong, but mapping never reads it."""
    shape = (count, 32, 32, 3)
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("image.npy", "w", force_zip64=True) as member:
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(member, header)
        hole = int(np.prod(shape))
        info = archive.getinfo("image.npy")
        info.file_size = info.compress_size = info.file_size + hole
        archive.start_dir = file.seek(hole, 1)
        with archive.open("label.npy", "w", force_zip64=True) as member:
            np.save(member, np.arange(count) * CLASSES // count)


def anonymous_mb() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon:")) * 1024 / 1e6


def measure(path: Path, count: int, steps: int) -> tuple[float, float]:
    """The peak and final megabytes added by opening the set and drawing batches from two passes."""
    images = torch.zeros(1000, 3, 32, 32, dtype=torch.uint8)
    real = ImageSet(images, torch.arange(1000) % CLASSES, tuple(map(str, range(CLASSES))))
    samples = [anonymous_mb()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(anonymous_mb())

    threading.Thread(target=watch, daemon=True).start()
    generated = GeneratedSet(path, like=real, count=count)
    batches = Batches(real, batch_size=128, seed=0, crop_padding=4, flip=True, generated=generated)
    first_step = max(count // 96 - steps // 2, 0)  # 96 generated images a batch: cross into a new pass.
    for step in range(first_step, first_step + steps):
        batches.batch(step)
    done.set()
    final = anonymous_mb()
    return max(*samples, final) - samples[0], final - samples[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stored", type=int, default=5_000_000, help="images in the file")
    parser.add_argument("--count", type=int, default=5_000_000, help="images kept")
    parser.add_argument("--steps", type=int, default=1000, help="batches of 128 to draw")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "generated.npz"
        # In another process, so that memory freed by the writer cannot hide any of the reader's.
        writer = multiprocessing.Process(target=write_sparse_set, args=(path, args.stored))
        writer.start()
        writer.join()
        peak, final = measure(path, args.count, args.steps)
    print(f"{args.count:,} of {args.stored:,} images add {peak:.0f} MB at peak, {final:.0f} MB at the end")
    return int(peak >= LIMIT_MB)


if __name__ == "__main__":
    raise SystemExit(main())
