"""Tables beside folders: which decides, what is said, and what `labels` changes."""

import json
import shutil

import openpyxl
import pytest
from test_table import read, table, write

from lipshift_cli import main
from timm_lipshift.data import EARLIER_CUT, load_splits, open_samples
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


@pytest.mark.parametrize("column", ["sex", "patient_id"])
def test_the_last_column_of_an_unlabelled_test_table_is_no_label(tmp_path, column):
    write(tmp_path, *(f"train/{i}.png" for i in range(6)), "test/6.png", "test/7.png")
    table(
        tmp_path / "train.csv", rows({i: i % 2 for i in range(6)}, f"image,{column},target", "{0},x{0},{1}")
    )
    table(tmp_path / "test.csv", f"image,{column}\n6,x6\n7,\n")
    assert load_splits(tmp_path).test_name == "held-out"
    assert read(tmp_path) == {"test/6.png": None, "test/7.png": None}


def test_a_column_of_masks_is_not_that_of_the_files(tmp_path):
    write(tmp_path, *FLAT, *(f"m{name}" for name in FLAT))
    table(tmp_path / "data.csv", rows(FLAT, "mask_path,image_path,label", "m{0},{0},{1}"))
    assert read(tmp_path) == FLAT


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
    table(
        tmp_path / "index.csv",
        rows(by_folder(SITES), "file,label,split", "{},{},train").replace("train", "test", 1),
    )
    assert read(tmp_path) == {"north/0.png": "north"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("index.csv", rows({f"north/{i}.png": i for i in range(3)}, "file,camera")),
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
        ("map.json", json.dumps(SITES | {"north/1.png": ["a", "b"]}), "north/1.png.* several labels"),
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


@pytest.mark.parametrize(
    "text", [rows(by_folder(SITES), "path,noisy_0,noisy_5", "{},{},north"), rows(SITES, "file,caption")]
)
def test_a_table_with_no_rival_labels_leaves_class_folders_alone(tmp_path, text):
    write(tmp_path, *SITES)
    table(tmp_path / "notes.csv", text)
    assert read(tmp_path) == by_folder(SITES)


PHOTOS = [f"{name}/{name}{number}" for name in ("ash", "elm") for number in range(3)]
TRAIN, TEST = PHOTOS[:2] + PHOTOS[3:5], PHOTOS[2::3]


def lines(names, line="{}"):
    return "".join(line.format(name) + "\n" for name in names)


def by_class(names):
    return json.dumps({key: [name for name in names if name.startswith(key)] for key in ("ash", "elm")})


def both(header, train, test):
    return header + lines(TRAIN, train) + lines(TEST, test)


LISTS = {
    "Food-101": {
        "meta/train.txt": lines(TRAIN),
        "meta/test.txt": lines(TEST),
        "meta/train.json": by_class(TRAIN),
        "meta/test.json": by_class(TEST),
        "meta/classes.txt": "ash\nelm\n",
    },
    "MIT Indoor": {"TrainImages.txt": lines(TRAIN, "{}.png"), "TestImages.txt": lines(TEST, "{}.png")},
    "eval": {"train.lst": lines(TRAIN), "eval.lst": lines(TEST)},
    "only a test list": {"testing_list.txt": lines(TEST, "images/{}.png")},
    "VOC": {"Sets/Main/trainval.txt": lines(name[4:] for name in TRAIN), "Sets/Main/test.txt": lines(TEST)},
    "trainval": {"trainval.txt": lines(PHOTOS), "train.txt": lines(TRAIN), "val.txt": lines(TEST)},
    "JSON": {"splits.json": json.dumps({"classes": ["ash"], "about": {}, "train": TRAIN, "test": TEST})},
    "a column": {"split.csv": both("image,set\n", "{},train", "{},test")},
    "no header": {"partition.txt": both("", "{} train", "{} test")},
    "a flag": {"index.csv": both("path,is_valid\n", "{}.png,False", "{}.png,True")},
    "two flags": {"index.csv": both("path,is_val,is_test\n", "{}.png,0,0", "{}.png,0,1")},
    "CUB-200": {
        "images.txt": "".join(f"{at} {name}.png\n" for at, name in enumerate(PHOTOS, 1)),
        "train_test_split.txt": "".join(f"{at} {int(name in TRAIN)}\n" for at, name in enumerate(PHOTOS, 1)),
    },
}


def write_lists(root, files):
    write(root, *(f"images/{name}.png" for name in PHOTOS))
    for name, text in files.items():
        table(root / name, text)


@pytest.mark.parametrize("form", LISTS)
def test_lists_of_splits_are_obeyed(tmp_path, form):
    write_lists(tmp_path, LISTS[form])
    for split, names in ("train", TRAIN), (None, TEST):
        assert read(tmp_path, split=split) == {f"images/{name}.png": name[:3] for name in names}
    assert not open_samples(tmp_path).warnings
    assert open_samples(tmp_path, labels="folders").split == "all"


def test_lists_divide_the_images_of_a_table_of_labels(tmp_path):
    labels = rows({name: name[-1] for name in PHOTOS})
    write_lists(tmp_path / "training_data", {**LISTS["MIT Indoor"], "labels.csv": labels})
    for option in None, "training_data/labels.csv":
        assert read(tmp_path, labels=option) == {f"training_data/images/{name}.png": "2" for name in TEST}


def test_an_earlier_run_keeps_ignoring_the_lists(tmp_path):
    write_lists(tmp_path, LISTS["MIT Indoor"])
    assert open_samples(tmp_path, groups=EARLIER_CUT).split == "all"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.txt": lines(PHOTOS), "test.txt": lines(TEST)}, "the split 'test', but .*train.txt"),
        ({"list_eval_partition.txt": both("", "{} 0", "{} 2")}, "Line 1 .* has the split '0'"),
        ({"test.txt": lines([*TEST, "ash/typo"])}, "Line 3 .* 'ash/typo'"),
    ],
)
def test_unclear_lists_are_refused(tmp_path, files, message):
    write_lists(tmp_path, files)
    with pytest.raises(InputError, match=f"{message}.*--labels folders"):
        open_samples(tmp_path)


def test_one_of_several_folds_can_be_chosen(tmp_path):
    write_lists(tmp_path, {"test1.txt": lines(TEST), "train2.txt": lines(TEST)})
    assert len(read(tmp_path, labels="test1.txt")) == 2


def test_a_list_cannot_train_on_the_test_folder(tmp_path):
    write(tmp_path, "train/a/0.png", "train/b/1.png", "test/a/2.png")
    table(tmp_path / "train.txt", "test/a/2.png")
    with pytest.raises(InputError, match="in the train split, but its folder in test"):
        open_samples(tmp_path)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, content in sheets.items():
        sheet = book.create_sheet(title)
        for row in content:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_is_a_table(tmp_path):
    write(tmp_path, *SHARDS)
    cells = [["Delivery 7"], [], ["Image", "Label"], *([number, number % 3] for number in range(6))]
    path = workbook(tmp_path / "labels.xlsx", About=[["By", "me"], ["On", 3]], Data=cells)
    expected = {name: str(number % 3) for number, name in enumerate(SHARDS)}
    assert read(tmp_path) == read(path) == read(tmp_path, labels="labels.xlsx:Label") == expected
    workbook(path, Train=cells[:-2], Test=[cells[2], *cells[-2:]])
    assert read(tmp_path) == read(path) == dict(list(expected.items())[-2:])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("labels.xls", "old", "Save it as .xlsx"),
        ("labels.csv", "", "is empty"),
        ("labels.json", " ", "is empty"),
    ],
)
def test_batches_do_not_become_classes_when_the_table_cannot_be_read(tmp_path, name, text, cause):
    write(tmp_path, *SHARDS)
    table(tmp_path / name, text)
    with pytest.raises(InputError, match=f"{name} .*{cause}.*--labels folders"):
        load_splits(tmp_path)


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
