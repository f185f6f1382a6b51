import io
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from timm_lipshift.data import load_splits, open_samples
from timm_lipshift.errors import InputError


def write(path, labels, image="img", label="label", names=("dog", "cat")):
    cells = []
    for number in labels:
        buffer = io.BytesIO()
        Image.new("RGB", (6, 4), (number + 10, 0, 0)).save(buffer, "PNG")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    features = {image: {"_type": "Image"}, label: {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({image: cells, label: labels}, metadata=metadata), path)
    return path


@pytest.mark.parametrize(("image", "label"), [("img", "label"), ("img", "fine_label"), ("image", "label")])
def test_hub_layout(tmp_path, image, label):
    write(tmp_path / "data/train-00000-of-00002-1359597a.parquet", [0, 0], image, label)
    write(tmp_path / "data/train-00001-of-00002-70d52db3.parquet", [1], image, label)
    write(tmp_path / "data/valid/0000.parquet", [1, 0], image, label)
    write(tmp_path / "data/test-00000-of-00001.parquet", [-1, -1], image, label)
    splits = load_splits(tmp_path, validation_fraction=0)
    assert (splits.train.classes, splits.test_name) == (("dog", "cat"), "valid")
    assert (splits.train.labels.tolist(), splits.test.labels.tolist()) == ([0, 0, 1], [1, 0])
    assert splits.train.images[:, 0, 0, 0].tolist() == [10, 10, 11]
    streamed = [
        (s.name, int(s.pixels[0, 0, 0]), s.label)
        for s in open_samples(tmp_path, split="train", classes=["cat", "dog"])
    ]
    assert streamed == [("0", 10, 1), ("1", 10, 1), ("2", 11, 0)]
    assert not open_samples(tmp_path, split="test").labelled


def test_one_file_without_class_names(tmp_path):
    splits = load_splits(write(tmp_path / "set.parquet", [0, 1] * 5, names=None), img_size=(2, 2))
    assert (splits.test.classes, splits.test.images.shape) == (("0", "1"), (2, 3, 2, 2))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train-00000-of-00002"], "one of 2 shards"),
        (["first/train", "second/train"], "different data sets"),
        (["train", "extra"], "extra.parquet belongs to no split"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, files, message):
    for name in files:
        write(tmp_path / f"{name}.parquet", [0, 1])
    with pytest.raises(InputError, match=message):
        load_splits(tmp_path)


def test_bad_files_and_missing_pyarrow(tmp_path, monkeypatch):
    path = write(tmp_path / "set.parquet", [0, 1], label="kind")
    with pytest.raises(InputError, match="needs one named label"):
        load_splits(path)
    path.write_text("a pointer file")
    with pytest.raises(InputError, match="Cannot read .*set.parquet"):
        load_splits(path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match="pip install 'pyarrow>="):
        load_splits(path)


def test_another_column_can_be_chosen(tmp_path):
    content = io.BytesIO()
    Image.new("L", (2, 2)).save(content, "PNG")
    columns = {"img": [content.getvalue()] * 2, "fine_label": [0, 1], "coarse_label": [1, 0]}
    pq.write_table(pa.table(columns), tmp_path / "test.parquet")
    samples = open_samples(tmp_path, labels="coarse_label")
    assert [sample.label for sample in samples] == [1, 0] and "'coarse_label'" in samples.labels_from
