import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from timm_lipshift.data import load_splits
from timm_lipshift.errors import InputError

ROWS = np.random.default_rng(0).integers(0, 256, (2, 3072), dtype=np.uint8)
LABELS, NAMES = [1, 0], ["plane", "car"]
BATCHES = [f"data_batch_{number}" for number in range(1, 6)]


def official_files(version, protocol=2):
    if version == "10-binary":
        records = np.column_stack([np.uint8(LABELS), ROWS]).tobytes()
        return {f"{name}.bin": records for name in [*BATCHES, "test_batch"]} | {
            "batches.meta.txt": b"plane\ncar\n\n"
        }
    if version == "100-binary":
        records = np.column_stack([np.uint8([9, 9]), np.uint8(LABELS), ROWS]).tobytes()
        return {"train.bin": records, "test.bin": records, "fine_label_names.txt": b"plane\ncar\n"}
    if version == "10-python":
        files = dict.fromkeys([*BATCHES, "test_batch"], {"data": ROWS, "labels": LABELS})
        files["batches.meta"] = {"label_names": NAMES}
    else:
        batch = {b"data": ROWS, b"fine_labels": LABELS, b"coarse_labels": [9, 9]}
        files = {"train": batch, "test": batch, "meta": {"fine_label_names": NAMES}}
    return {name: pickle.dumps(content, protocol) for name, content in files.items()}


def write(tmp_path, files):
    folder = tmp_path / "copy/cifar"
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def assert_read(source, train_count):
    splits = load_splits(source, validation_fraction=0)
    assert np.array_equal(splits.test.images, ROWS.reshape(2, 3, 32, 32))
    assert (splits.test.labels.tolist(), list(splits.test.classes)) == (LABELS, NAMES)
    assert len(splits.train) == train_count


@pytest.mark.parametrize("version", ["10-python", "100-python", "10-binary", "100-binary"])
def test_packed_and_unpacked(tmp_path, version):
    folder = write(tmp_path, official_files(version))
    for source in folder, folder.parent, shutil.make_archive(tmp_path / "packed", "gztar", folder.parent):
        assert_read(source, 2 if version.startswith("100") else 10)


def test_pickles_saved_again_by_a_new_python(tmp_path):
    assert_read(write(tmp_path, official_files("100-python", protocol=5)), 2)


def test_pickles_from_python_2(tmp_path):
    """The official files hold their pixels in a Python 2 `str`, which Python 3 cannot write."""
    batch = (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T\x00\x18\x00\x00" + ROWS.tobytes() + b"tbU\x0bfine_labels](K\x01K\x00eu."
    )
    assert_read(write(tmp_path, official_files("100-python") | {"test": batch}), 2)


def test_a_pickle_cannot_run_code(tmp_path):
    marker = tmp_path / "marker"

    class TouchesMarker:
        def __reduce__(self):
            return Path.touch, (marker,)

    folder = write(tmp_path, official_files("100-python") | {"test": pickle.dumps(TouchesMarker())})
    with pytest.raises(InputError, match="not allowed"):
        load_splits(folder)
    assert not marker.exists()


def test_incomplete_copies_are_refused(tmp_path):
    folder = write(tmp_path, official_files("10-binary"))
    archive = Path(shutil.make_archive(tmp_path / "packed", "gztar", folder))
    archive.write_bytes(archive.read_bytes()[:3000])
    with pytest.raises(InputError, match="Cannot read .*packed.tar.gz"):
        load_splits(archive)
    (folder / "data_batch_3.bin").write_bytes(bytes(4000))
    with pytest.raises(InputError, match="data_batch_3.bin is not a valid"):
        load_splits(folder)
    (folder / "data_batch_3.bin").unlink()
    with pytest.raises(InputError, match="lacks the CIFAR files data_batch_3.bin"):
        load_splits(folder)
