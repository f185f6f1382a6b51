import json
import shutil
import unicodedata
from contextlib import suppress
from urllib.parse import quote

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from timm_lipshift.data import load_splits, open_samples
from timm_lipshift.data.readers.sheets import decode_text
from timm_lipshift.errors import InputError

EXPECTED = {"images/a 1.png": "cat", "images/b.png": "dog", "images/é.png": "cat"}
PLAIN = "file,label\nimages/a 1.png,cat\nimages/b.png,dog\nimages/é.png,cat\n"
BARE = PLAIN.partition("\n")[2]


def write(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (3, 2), number).save(root / name)


def table(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def read(source, **options):
    samples = open_samples(source, **options)
    return {s.name: None if s.label is None else samples.classes[s.label] for s in samples}


@pytest.fixture
def root(tmp_path):
    write(tmp_path, *EXPECTED)
    return tmp_path


SPELLINGS = {
    "plain": PLAIN,
    "no header": BARE,
    **{f"separator {separator!r}": BARE.replace(",", separator) for separator in (";", "\t", "|", " , ")},
    "spaces": '"images/a 1.png"  cat\nimages/b.png dog\nimages/é.png cat',
    "windows": PLAIN.replace("/", "\\").replace("\n", "\r\n").replace("b.png", "B.PNG"),
    "old mac": unicodedata.normalize("NFD", PLAIN).replace("\n", "\r"),
    "titles": f"sep=,\nMy photos,\nExported,today\n\n{PLAIN},\n# The end\n\n",
    "joined twice, own header": PLAIN.replace("label", "Art") * 2,
    "no-break space": PLAIN.replace(" ", "\N{NO-BREAK SPACE}"),
    "joined twice": PLAIN + "\ufeff" + PLAIN,
    "base names": PLAIN.replace("images/", ""),
    "no suffixes": PLAIN.replace("images/", "").replace(".png", ""),
    "another machine": PLAIN.replace("images/", "C:\\Users\\Me\\images\\"),
    "label first": "cat\tD:\\images\\a 1.png\ndog\tD:\\images\\b.png\ncat\tD:\\images\\é.png",
    "own header": PLAIN.replace("file,label", "Bild,Tierart"),
    "pandas": ",path,species\n0,images/a 1.png,cat\n1,images/b.png,dog\n2,images/é.png,cat",
    "more columns": 'Note,Class Name,Image\n"a,\nb",cat,./images/a 1.png\n,dog,b.png\nc,cat,é.png',
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(root, spelling):
    assert read(table(root / "Labels.CSV", SPELLINGS[spelling])) == EXPECTED
    assert read(root) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(root, encoding):
    assert read(table(root / "labels.csv", PLAIN, encoding)) == EXPECTED


@pytest.mark.parametrize("name", ["naïve 猫", "Größe", "né"])
def test_valid_utf_8_is_never_taken_for_a_code_page(name):
    rows = [f'{i:02}.png,"<b>&""",secret-{i // 4},{i // 8},test' for i in range(44)]
    text = "\n".join(["file,label,part_id,shift,split", *rows, *[f"44.png,{name},secret-11,5,test"] * 4])
    assert decode_text(text.encode(), "labels.csv") == (text, True)


def test_another_code_page_is_never_misread_in_silence(tmp_path):
    write(tmp_path, "кот.png", "b.png")
    path = table(tmp_path / "labels.csv", "b.png;кот", "cp1251")
    assert "save it as UTF-8" in open_samples(path).warnings[0]
    with pytest.raises(InputError, match="Line 1 .* save the table as UTF-8"):
        open_samples(table(path, "кот.png;a\nb.png;b", "cp1251"))


def test_absolute_and_outside_paths_and_a_zip(root, tmp_path_factory):
    assert read(table(root / "labels.csv", PLAIN.replace("images/", f"{root}/images/"))) == EXPECTED
    (root / "labels.csv").unlink()
    path = table(root / "notes/labels.csv", PLAIN.replace("images/", "../images/"))
    assert read(path) == {f"../{name}": label for name, label in EXPECTED.items()}
    assert read(shutil.make_archive(tmp_path_factory.mktemp("zip") / "set", "zip", root)) == EXPECTED


@pytest.mark.parametrize("tail", ["", ".0", ".000000e+00"])
def test_a_table_trains_as_its_class_folders_in_any_row_order(tmp_path, tail):
    names = [f"{number % 2}/{number}.png" for number in range(20)]
    write(tmp_path, *names)
    expected = load_splits(tmp_path)
    splits = load_splits(
        table(tmp_path / "a.csv", "".join(f"{name},{name[0]}{tail}\n" for name in names[::-1]))
    )
    assert splits.train.classes == ("0", "1")
    for part, clean in (splits.train, expected.train), (splits.test, expected.test):
        assert torch.equal(part.images, clean.images) and torch.equal(part.labels, clean.labels)


@pytest.mark.parametrize("header", ["", "file,label,split\n", "Datei,Art,Teil\n"])
def test_a_split_column(root, header):
    path = table(root / "labels.csv", f"{header}a 1.png,cat,Train\nb.png,dog,training\né.png,dog,validation")
    splits = load_splits(path)
    assert (splits.test_name, splits.train.labels.tolist(), splits.test.labels.tolist()) == (
        "val",
        [0, 1],
        [1],
    )
    assert read(path) == {"images/é.png": "dog"}


def test_classes_may_be_called_train_and_test(root):
    path = table(root / "labels.csv", PLAIN.replace("cat", "train").replace("dog", "test"))
    assert open_samples(path).classes == ("test", "train")


@pytest.mark.parametrize("folders", [("train", "test"), ("train_images", "test_images")])
def test_a_table_for_each_split(tmp_path, folders):
    write(tmp_path, *(f"{folder}/{number}.png" for folder in folders for number in range(2)))
    table(tmp_path / "train.csv", "id,label\n0,b\n1,a\n")
    table(tmp_path / "test.csv", "id\n0\n1\n")
    table(tmp_path / "sample_submission.csv", "id,label\n0,a\n1,a\n")
    assert read(tmp_path, split="train") == {f"{folders[0]}/0.png": "b", f"{folders[0]}/1.png": "a"}
    assert read(tmp_path) == {f"{folders[1]}/0.png": None, f"{folders[1]}/1.png": None}


def test_a_table_inside_each_split(tmp_path):
    write(tmp_path, "train/0.png", "train/1.png", "test/0.png")
    table(tmp_path / "train/metadata.csv", "file_name,label\n0.png,a\n1.png,b")
    table(tmp_path / "test/metadata.csv", "file_name,label\n0.png,b")
    assert load_splits(tmp_path).test.labels.tolist() == [1]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na/0.png,x",
        "file,owner\na/0.png,x\na/1.png,y",
        "epoch,loss\n0,5\n1,4",
        "a/0.png,1,x\na/1.png,1,y",
    ],
)
def test_other_tables_leave_class_folders_alone(tmp_path, text):
    write(tmp_path, "a/0.png", "a/1.png", "b/2.png")
    table(tmp_path / "notes.csv", text)
    assert read(tmp_path) == {"a/0.png": "a", "a/1.png": "a", "b/2.png": "b"}


@pytest.mark.parametrize(
    "text",
    ["name,label,radius,certified\n0.png,a,0.1,True", "epoch,loss\n0,5", "file,width,height\n0.png,3a,2a"],
)
def test_other_tables_label_nothing(tmp_path, text):
    write(tmp_path, "0.png")
    table(tmp_path / "out.csv", text)
    assert read(tmp_path) == {"0.png": None}


def test_missing_and_unlisted_images(root):
    table(root / "labels.csv", PLAIN.replace("b.png", "gone.png"))
    with pytest.raises(InputError, match="Line 3 of .*labels.csv names 'images/gone.png'"):
        open_samples(root)
    samples = open_samples(root, skip_corrupt=True)
    assert (len(list(samples)), samples.skipped) == (2, ["images/gone.png"])
    assert "no line for 1 of the 3 images, such as images/b.png" in samples.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "labels.csv is empty"),
        ("file,label\n\n", "has a header but no rows"),
        ("file,label\nother.png,cat", "names no image"),
        (PLAIN.replace("dog", ""), "Line 3 .* has no label"),
        (PLAIN.replace("dog", "#N/A"), "Line 3 .* has no label"),
        (PLAIN.replace("dog", '"dog'), "Line 3 .* Check its quotes"),
        (PLAIN.replace("dog", "dog, big"), "Line 3 .* more cells"),
        (PLAIN + "b.png,cat", "Line 5 .* an earlier line says 'dog'"),
        (PLAIN.replace("images/a 1.png,cat", "typo,bird"), "Line 2 .* names 'typo'"),
        (BARE.replace("images/a 1.png", "typo"), "Line 1 .* names 'typo'"),
        (PLAIN + "Total,3", "Line 5 .* names 'Total'"),
        (PLAIN + "twin.png,cat", "could be x/twin.png or y/twin.png"),
        (PLAIN + "z/twin.png,cat", "'z/twin.png', which is not an image"),
        ("file,label,split\nb.png,dog,trian", "Line 2 .* split 'trian'"),
        ("file,kind,owner\nb.png,dog,me", "columns 'kind' or 'owner'"),
        ("file\nb.png", "gives no labels"),
    ],
)
def test_unclear_tables_are_refused(root, text, message):
    write(root, "x/twin.png", "y/twin.png")
    with pytest.raises(InputError, match=message):
        load_splits(table(root / "labels.csv", text))


def test_a_guessed_column_and_an_empty_table_are_reported(root):
    table(root / "labels.csv", PLAIN.replace("label", "owner"))
    assert "'owner' gives the labels" in open_samples(root).warnings[0]
    table(root / "labels.csv", "file,label\n")
    with pytest.raises(InputError, match="labels.csv has a header but no rows"):
        load_splits(root)


def test_rival_tables_are_refused(root):
    table(root / "new.csv", PLAIN)
    table(root / "old.csv", PLAIN.replace("dog", "cat"))
    with pytest.raises(InputError, match="new.csv gives images/b.png the label 'dog', but .*old.csv"):
        load_splits(root)


NOTES = [f"{number}.png,{'ab'[number % 2]},ok" for number in range(6)]


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({2: '2.png,a,"see photo'}, 4),
        ({2: '2.png,a,"see photo', 3: '3.png,b,5"'}, 4),
        ({0: '"0.png,a,ok'}, 2),
        ({0: '0.png,a,"' + "long" * 40_000}, 2),
    ],
)
def test_a_stray_quote_hides_no_rows(tmp_path, separator, changes, line):
    write(tmp_path, *(f"{number}.png" for number in range(6)))
    lines = ["file,label,note", *(dict(enumerate(NOTES)) | changes).values()]
    table(tmp_path / "labels.csv", "\n".join(lines).replace(",", separator))
    with pytest.raises(InputError, match=f"Line {line} of .*labels.csv .*Check its quotes"):
        open_samples(tmp_path)


@pytest.mark.parametrize("note", ['5" wide', '"like\n1.png"', '"say ""hi""" ', '"quoted" in part'])
def test_harmless_quotes_are_read(tmp_path, note):
    write(tmp_path, "0.png", "1.png")
    path = table(tmp_path / "labels.csv", f'file,label,note\n0.png,a,{note}\n1.png,b,"last')
    assert read(path) == {"0.png": "a", "1.png": "b"}


@pytest.mark.parametrize(
    "names", ["class1,class2,class3", " dent, rust, sound", "0,1,2", "target,clutter,sea"]
)
@pytest.mark.parametrize("bits", [("0", "1"), ("0.0", "1.000e+00"), ("False", "True"), ("", "1")])
def test_one_hot_columns_name_the_classes(tmp_path, names, bits):
    write(tmp_path, *(f"{row}.png" for row in range(4)))
    lines = [f"{row}.png,3," + ",".join(bits[row % 3 == c] for c in range(3)) for row in range(4)]
    table(tmp_path / "_classes.csv", "\n".join([f"filename,width,{names}", *lines]))
    assert read(tmp_path) == {f"{row}.png": names.split(",")[row % 3].strip() for row in range(4)}


@pytest.mark.parametrize(
    "text", ["file,cat,Unlabeled\na 1.png,1,0\nb.png,0,1\né.png,1,0", PLAIN.replace("dog", "no label")]
)
def test_a_column_or_cell_that_means_no_label_is_no_class(root, text):
    assert read(table(root / "labels.csv", text)) == {"images/a 1.png": "cat", "images/é.png": "cat"}


@pytest.mark.parametrize("spelling", ["CAT", "cat.", "ｃａｔ", "c\u200bat"])
def test_a_slip_in_one_cell_makes_no_class(root, spelling):
    samples = open_samples(table(root / "labels.csv", PLAIN.replace("é.png,cat", f"é.png,{spelling}")))
    first, dog, second = (sample.label for sample in samples)
    assert first == second != dog and len(samples.classes) == 2


def test_an_empty_column_of_labels_is_named(root):
    table(root / "labels.csv", PLAIN.replace("cat", "").replace("dog", ""))
    with pytest.raises(InputError, match="^There are no labels in the column 'label'"):
        load_splits(root)


CELLS = st.sampled_from(
    ["b.png", "é", "label", "split", "train", "1", "0", "", '"', "#", "/", "..", "\0", "{", "a b"]
)


@settings(max_examples=150)
@given(st.lists(st.lists(CELLS, max_size=4), max_size=4), st.sampled_from([",", " ", "json"]))
def test_any_table_is_read_or_refused(root, rows, form):
    for old in root.glob("labels.*"):
        old.unlink()
    text = json.dumps(rows) if form == "json" else "\n".join(map(form.join, rows))
    for source in table(root / ("labels.json" if form == "json" else "labels.csv"), text), root:
        with suppress(InputError):
            assert read(source, split="all").keys() <= EXPECTED.keys()


def test_rows_that_are_not_one_hot(root):
    text = "file,cat,dog,blurred\na 1.png,1,0,0\nb.png,0,1,1\né.png,1,0,0"
    path = table(root / "labels.csv", text)
    with pytest.raises(InputError, match="Line 3 .* marks several .* --labels"):
        open_samples(path)
    assert read(path, labels="cat,dog") == EXPECTED
    assert list(read(path, labels="blurred").values()) == ["0", "1", "0"]
    with pytest.raises(InputError, match="Line 3 .* no label"):
        open_samples(table(path, text.replace("0,1,1", "0,0,0")))


@pytest.mark.parametrize(
    "spell",
    [
        lambda name: f"/data/upload/3/8f2a1b3c-{name.replace(' ', '_')}",
        lambda name: f"/data/local-files/?d=photos/{quote(name)}",
        lambda name: f"https://example.org/bucket/{quote(name)}?signature=a/b",
        lambda name: f"s3://bucket/job/{name}",
        lambda name: f"upload/3/{name}",
    ],
)
def test_the_prefixes_of_labelling_tools(root, spell):
    lines = [f"1,{label},{spell(name.removeprefix('images/'))}" for name, label in EXPECTED.items()]
    table(root / "export.csv", "\n".join(["annotator,choice,image", *lines]))
    assert read(root) == EXPECTED


@pytest.mark.parametrize("name", ["/old/x/b.png", "/old/test/b.png"])
def test_a_missing_image_is_not_taken_from_another_folder(root, name):
    write(root, "x/other.png")
    with pytest.raises(InputError, match="Line 3 .* not an image"):
        open_samples(table(root / "labels.csv", PLAIN.replace("images/b.png", name)))


def test_unique_ids_are_not_classes(tmp_path):
    write(tmp_path, *(f"{number}.png" for number in range(24)))
    lines = [f"{number}.png,p{max(number, 1)},{number % 2}" for number in range(24)]
    table(tmp_path / "labels.csv", "\n".join(["file,label,kind", *lines]))
    with pytest.raises(InputError, match="column 'label' .* unique IDs .* --labels COLUMN"):
        load_splits(tmp_path)
    assert load_splits(tmp_path, labels="kind").train.classes == ("0", "1")
