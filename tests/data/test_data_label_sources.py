"""Tables beside folders: which decides, what is said, and what `labels` changes."""

import json
import shutil

import pytest
from test_data_table import read, table, write

from lipshift_cli import main
from timm_lipshift.data import load_splits, open_samples
from timm_lipshift.errors import InputError

SHARDS = {f"shard{i // 3}/{i}.png": "abc"[i % 3] for i in range(6)}
SITES = {name.replace("shard0", "north").replace("shard1", "south"): label for name, label in SHARDS.items()}
FLAT = {f"{i}.png": "abc"[i % 3] for i in range(6)}


def rows(labels, header="file,label", line="{},{}"):
    return "\n".join([header, *(line.format(*item) for item in labels.items())]) + "\n"


def by_folder(labels):
    return {name: name.partition("/")[0] for name in labels}


def studio(name, label):
    def answer(choice):
        return [{"result": [{"value": {"choices": [choice]}, "type": "choices"}]}]

    return {"id": 7, "annotations": answer(label), "predictions": answer("z"), "data": {"image": name}}


def coco(labels):
    return {
        "images": [{"id": i, "file_name": name} for i, name in enumerate(labels)],
        "categories": [{"id": ord(name), "name": name} for name in "abc"],
        "annotations": [{"image_id": i, "category_id": ord(name)} for i, name in enumerate(labels.values())],
    }


FORMS = {
    "labels.csv": rows,
    "train.txt": lambda labels: rows(labels, "", "{} {}"),
    "metadata.jsonl": lambda labels: rows(labels, "", '{{"file_name": "{}", "label": "{}", "width": 3}}'),
    "map.json": json.dumps,
    "dataset.json": lambda labels: json.dumps({"labels": list(labels.items())}),
    "studio.json": lambda labels: json.dumps([studio(*item) for item in labels.items()], indent=1),
    "coco.json": lambda labels: json.dumps(coco(labels)),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("labels", [SHARDS, SITES, FLAT])
def test_a_table_decides_and_says_so(tmp_path, name, labels):
    write(tmp_path, *labels)
    path = table(tmp_path / name, FORMS[name](labels))
    assert read(tmp_path) == read(path) == labels
    assert str(path) in open_samples(tmp_path).labels_from
    assert read(tmp_path, labels="folders") == (dict.fromkeys(FLAT) if labels is FLAT else by_folder(labels))


def test_metadata_in_parquet(tmp_path):
    import pyarrow.parquet

    write(tmp_path, *SHARDS)
    columns = {"file_name": list(SHARDS), "label": list(SHARDS.values())}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "metadata.parquet")
    assert read(tmp_path) == SHARDS


def test_a_table_in_each_shard_and_a_copy_in_json(tmp_path):
    write(tmp_path, *SHARDS)
    for shard in "shard0", "shard1":
        own = {name[7:]: label for name, label in SHARDS.items() if name.startswith(shard)}
        table(tmp_path / shard / "metadata.csv", rows(own))
        table(tmp_path / shard / "copy.json", json.dumps(own))
    assert read(tmp_path) == SHARDS and not open_samples(tmp_path).warnings


@pytest.mark.parametrize("header", ["diagnosis", "grade"])
def test_a_competition(tmp_path, header):
    write(tmp_path, *(f"train_images/e{i}.png" for i in range(6)), "test_images/e6.png")
    table(tmp_path / "train.csv", rows({f"e{i}": i % 3 for i in range(6)}, f"id_code,{header}"))
    assert len(read(tmp_path)) == 6
    table(tmp_path / "test.csv", "id_code\ne6\n")
    splits = load_splits(tmp_path)
    assert (splits.train.classes, splits.test_name) == (("0", "1", "2"), "held-out")
    assert splits.labels_from == f"Labels come from the column {header!r} of {tmp_path / 'train.csv'}."
    assert read(tmp_path) == {"test_images/e6.png": None}


@pytest.mark.parametrize("path", ["test/truth.csv", "truth.csv", "test/images/GT-final_test.csv"])
@pytest.mark.parametrize("split", ["test", "val"])
def test_a_table_for_one_split_and_padded_folders_for_another(tmp_path, path, split):
    write(
        tmp_path,
        *(f"train/{i % 3:05}/{i}.png" for i in range(9)),
        *(f"{split}/images/1{i}.png" for i in range(2)),
    )
    path = table(tmp_path / path.replace("test", split), "Filename;Width;ClassId\n10.png;3;2\n11.png;3;0\n")
    splits = load_splits(tmp_path, validation_fraction=0)
    assert (splits.train.classes, len(splits.train)) == (("00000", "00001", "00002"), 9)
    assert (splits.test_name, splits.test.labels.tolist()) == (split, [2, 0])
    assert "folder names" in splits.labels_from and str(path) in splits.labels_from
    assert [sample.label for sample in open_samples(path, classes=splits.train.classes)] == [2, 0]


def test_padding_counts_where_it_tells_classes_apart(tmp_path):
    write(tmp_path, "train/1/0.png", "train/01/0.png", "test/01/0.png")
    assert read(tmp_path) == {"test/01/0.png": "01"}


def test_splits_come_from_the_folders_of_one_table(tmp_path):
    labels = {"train/0.png": "a", "train/1.png": "b", "test/0.png": "b"}
    write(tmp_path, *labels)
    path = table(tmp_path / "labels.csv", rows(labels))
    assert read(tmp_path) == {"test/0.png": "b"} and read(path) == labels


def test_one_table_for_class_folders_and_loose_test_images(tmp_path):
    labels = {"train/a/0.png": "a", "train/b/1.png": "b", "test/2.png": "b"}
    write(tmp_path, *labels)
    table(tmp_path / "labels.csv", rows(labels))
    assert read(tmp_path) == {"test/2.png": "b"} and not open_samples(tmp_path).warnings


@pytest.mark.parametrize(
    ("name", "text"), [("classes.txt", "0 x\n1 y"), ("id2label.json", '{"0": "x", "1": "y"}')]
)
def test_a_list_of_classes_labels_no_numbered_images(tmp_path, name, text):
    write(tmp_path, *FLAT)
    table(tmp_path / name, text)
    assert read(tmp_path) == dict.fromkeys(FLAT)


def test_a_table_that_repeats_the_folders_adds_only_splits(tmp_path):
    write(tmp_path, *SITES)
    table(tmp_path / "index.csv", rows(by_folder([*list(SITES)[1:], "north/gone.png"])))
    assert read(tmp_path) == by_folder(SITES)
    assert "lacks 1 images" in open_samples(tmp_path).warnings[0]
    table(
        tmp_path / "index.csv",
        rows(by_folder(SITES), "file,label,split", "{},{},train").replace("train", "test", 1),
    )
    assert read(tmp_path) == {"north/0.png": "north"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("noisy.csv", rows(by_folder(SITES), "path,noisy_0,noisy_5", "{},{},north")),
        ("metadata.jsonl", rows(SITES, "", '{{"file_name": "{}", "text": "a photo of {}"}}')),
        ("predictions.csv", rows(SITES)),
        ("labels.csv", "file,label\nother.png,a"),
        ("labels.xlsx", ""),
        ("settings.json", "{broken"),
    ],
)
def test_notes_leave_class_folders_alone_with_a_word(tmp_path, name, text):
    write(tmp_path, *SITES)
    table(tmp_path / name, text)
    assert read(tmp_path) == by_folder(SITES)
    assert name in open_samples(tmp_path).warnings[0]


@pytest.mark.parametrize(
    ("text", "message", "option", "count"),
    [
        (rows(SITES, "file,kind"), "--labels data.csv:kind", "data.csv:kind", 6),
        (rows(SITES, "file,kind,owner", "{},{},me"), "'kind' or 'owner'.*--labels COLUMN", "Kind", 6),
        (rows(SITES, "", "{},{},me"), "'2' or '3'", "2", 6),
        (rows(SITES, "file,label1,label2", "{},{},x"), "'label1' or 'label2'", "label1", 6),
        ("file,label\nnorth/0.png,a\nsouth/4.png,b", "only 2 of the 6.*--labels data.csv", "data.csv", 2),
    ],
)
def test_where_either_could_be_meant_the_option_settles_it(tmp_path, text, message, option, count):
    write(tmp_path, *SITES)
    table(tmp_path / "data.csv", text)
    with pytest.raises(InputError, match=f"{message}.*--labels folders"):
        open_samples(tmp_path)
    found = read(tmp_path, labels=option)
    assert len(found) == count and found.items() <= SITES.items()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels.csv", rows(SITES).replace(",b", ",", 1), "Line 3 .* no label"),
        ("labels.csv", rows(SITES) + "gone.png,a", "Line 8 .* names 'gone.png'"),
        ("metadata.jsonl", FORMS["metadata.jsonl"](SITES)[:-9], "Line 7 .* not JSON"),
        ("map.json", json.dumps(SITES | {"north/1.png": ["a", "b"]}), "Entry 2 .* several labels"),
    ],
)
def test_a_faulty_table_does_not_hand_over_to_the_folders(tmp_path, name, text, message):
    write(tmp_path, *SITES)
    table(tmp_path / name, text)
    with pytest.raises(InputError, match=f"{message}.*--labels folders"):
        open_samples(tmp_path)


def test_a_table_from_elsewhere_and_choices_that_do_not_apply(tmp_path):
    write(tmp_path / "set", *SITES)
    path, root = table(tmp_path / "mine.csv", rows(SITES)), tmp_path / "set"
    assert read(shutil.make_archive(root, "zip", root), labels=str(path)) == SITES
    for source, option, message in [
        (root, "gone.csv", "neither in"),
        (root, "kind", "no table"),
        (root, f"{path}:kind", "has 'label' beside"),
        (path, "folders", "only name one of its columns"),
        ("digits", "folders", "does not apply"),
    ]:
        with pytest.raises(InputError, match=message):
            open_samples(source, labels=option)


def test_a_run_and_a_certificate_keep_their_reading_or_name_the_option(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    labels = {f"{'ab'[i % 2]}/{i}.png": "ab"[i // 6] for i in range(12)}
    write(tmp_path / "set", *labels)
    train = ["train", "--output", "run"]
    assert main([*train, "--data", "set", "data.img_size=8", "max_steps=1", "model.widths=[4,4,4,4]"]) == 0
    assert main(["certify", "run", "set", "--output", "before.json"]) == 0
    assert capsys.readouterr().err.count("Labels come from the folder names.") == 2

    table(tmp_path / "set/metadata.jsonl", FORMS["metadata.jsonl"](labels))
    for command in ["verify", "before.json"], [*train, "--resume"]:
        assert main(command) != 0 and "--labels folders" in capsys.readouterr().err
        assert main([*command, "--labels", "folders"]) == 0
    assert "--labels=folders" in capsys.readouterr().out
    assert main(["certify", "run", "set", "--labels", "folders", "--output", "after.json"]) == 0
    assert main(["verify", "after.json"]) == 0
