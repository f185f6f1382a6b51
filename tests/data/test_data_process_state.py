"""Importing and decoding leave the caller's process as it was."""

import io
import logging
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from PIL import Image, PngImagePlugin

from timm_lipshift.data.decoding import decode
from timm_lipshift.errors import InputError

FRESH_PROCESS = """
import logging, sys, warnings
from PIL import Image, PngImagePlugin
import timm_lipshift

def state():
    handlers = [list(logging.getLogger(name).handlers) for name in ("", "PIL", "imagecodecs", "tifffile")]
    return PngImagePlugin.MAX_TEXT_CHUNK, Image.MAX_IMAGE_PIXELS, handlers, [*warnings.filters], {*Image.OPEN}

Image.init()
before = state()
import timm_lipshift.generate, timm_lipshift.teaching
assert len(list(timm_lipshift.data.open_samples(sys.argv[1]))) == 3
assert state() == before and before[0] == 1 << 20, (before, state())
"""


def state():
    handlers = [list(logging.getLogger(name).handlers) for name in ("imagecodecs", "tifffile")]
    return PngImagePlugin.MAX_TEXT_CHUNK, handlers, list(warnings.filters)


def test_importing_and_reading_with_every_library_change_nothing(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    for name in ("deep.png", "deep.tif"):
        Image.new("I;16", (8, 8)).save(tmp_path / name)
    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save(tmp_path / "phone.heic")
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, tmp_path], check=True, timeout=300)


def test_a_thread_that_ends_first_neither_ends_anothers_leniency_nor_leaves_its_own():
    file, text = io.BytesIO(), PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * 3_000_000, zip=True)
    Image.new("L", (3, 2)).save(file, "PNG", pnginfo=text)

    class Paused(io.BytesIO):
        def __init__(self, content):
            super().__init__(content)
            self.reached, self.resumed = Event(), Event()

        def read(self, *size):
            self.reached.set()
            assert self.resumed.wait(60)
            return super().read(*size)

    before, damaged, sound = state(), Paused(b"no image"), Paused(file.getvalue())
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(decode, lambda: damaged, "damaged")
        assert damaged.reached.wait(60)
        second = threads.submit(decode, lambda: sound, "sound")
        assert sound.reached.wait(60)
        warnings.filterwarnings("ignore", "the caller's own")
        own = warnings.filters[0]
        damaged.resumed.set()
        failure = first.exception()
        sound.resumed.set()
        assert isinstance(failure, InputError) and second.result().shape == (1, 2, 3)
    assert state() == (*before[:2], [own, *before[2]])
    with pytest.raises(ValueError, match="MAX_TEXT_CHUNK"):
        Image.open(file)
