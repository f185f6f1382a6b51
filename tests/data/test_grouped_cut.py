"""Parts, patients and copies stay on one side of every cut, in training and in certification alike."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_table import table, write

from timm_lipshift.data import EARLIER_CUT, ImageSet, cut, load_splits, open_samples
from timm_lipshift.errors import InputError

COUNT = 60


def parts_table(
    root, header="part_id", cell=lambda number: ("p{}", "P{}", "p{}.")[number % 3].format(number // 3)
):
    """Each image is filled with its number. Three in a row show one part."""
    write(root, *(f"{number:02}.png" for number in range(COUNT)))
    lines = [f"{number:02}.png,{'ab'[number // 3 % 2]},{cell(number)}" for number in range(COUNT)]
    return table(root / "labels.csv", "\n".join([f"file,label,{header}", *lines]))


def numbers(part):
    return part.images[:, 0, 0, 0].tolist()


def sides(splits, size=3):
    return [{n // size for n in numbers(part)} for part in (splits.train, splits.validation, splits.test)]


def are_apart(splits, size=3):
    found = sides(splits, size)
    return all(found) and sum(map(len, found)) == len(set.union(*found))


@pytest.mark.parametrize(
    "header", ["part_id", "Patient ID", "lesion", "group", "StudyInstanceUID", "Case No."]
)
def test_a_plain_column_keeps_its_groups_whole(tmp_path, header):
    splits = load_splits(parts_table(tmp_path, header))
    assert are_apart(splits) and (len(splits.validation), len(splits.test)) == (6, 12)
    assert f"same {header!r} stay together: 60 images are 20 groups" in splits.groups_from
    for part in splits.train, splits.validation, splits.test:
        assert part.groups.tolist() == [number // 3 * 3 for number in numbers(part)]


def test_the_argument_names_another_column_or_none(tmp_path):
    path = parts_table(tmp_path, "tray")
    plain = load_splits(path)
    assert not are_apart(plain) and plain.train.groups is None and not plain.groups_from
    assert are_apart(load_splits(path, groups="Tray"))
    assert are_apart(
        load_splits(table(tmp_path / "a.csv", path.read_text().replace("label", "x")), groups="tray")
    )
    for source in path, "digits":
        with pytest.raises(InputError, match="--groups names the column 'trey'"):
            load_splits(source, groups="trey")
    parts_table(tmp_path)
    for option in "none", EARLIER_CUT:
        assert sides(load_splits(path, groups=option), 1) == sides(plain, 1)


def test_several_columns_join_and_unknown_cells_do_not(tmp_path):
    path = parts_table(
        tmp_path, "lesion_id,patient_id", lambda n: f"l{n // 3},{n // 6 if n < 30 else 'unknown'}"
    )
    assert open_samples(path).groups.tolist() == [n // 6 * 6 if n < 30 else n // 3 * 3 for n in range(COUNT)]


@pytest.mark.parametrize("labels", [None, "folders"])
def test_a_table_of_patients_beside_class_folders(tmp_path, labels):
    write(tmp_path, *(f"{'ab'[n // 3 % 2]}/{n}.png" for n in range(COUNT)))
    table(tmp_path / "info.csv", "image,patient\n" + "".join(f"{n}.png,{n // 3}\n" for n in range(COUNT)))
    splits = load_splits(tmp_path, labels=labels)
    assert splits.train.classes == ("a", "b") and are_apart(splits)


def test_groups_in_arrays_and_parquet(tmp_path):
    import pyarrow.parquet

    images = np.arange(COUNT, dtype=np.uint8).reshape(-1, 1, 1)
    columns = {"label": np.arange(COUNT) // 3 % 2, "patient_id": np.arange(COUNT) // 3}
    np.savez(tmp_path / "set.npz", image=images, **columns)
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        Image.fromarray(image).save(file, "PNG")
    content = pyarrow.table({"image": [file.getvalue() for file in files], **columns})
    pyarrow.parquet.write_table(content, tmp_path / "set.parquet")
    assert all(are_apart(load_splits(tmp_path / name)) for name in ("set.npz", "set.parquet"))


def test_a_source_whose_own_splits_share_groups_keeps_them_with_a_warning(tmp_path):
    path = parts_table(tmp_path, "part,split", lambda n: f"{n // 3},{'test' if n >= 50 else 'train'}")
    splits, samples = load_splits(path), open_samples(path)
    assert numbers(splits.test) == list(range(50, 60)) and not sides(splits)[0] & sides(splits)[1]
    for warnings in splits.warnings, samples.warnings:
        assert "1 of the 10 test images, such as 50.png, share their 'part' with train" in warnings[0]
    assert samples.groups.tolist() == splits.test.groups.tolist()


def test_too_few_groups_are_never_parted(tmp_path):
    with pytest.raises(InputError, match="too few groups by 'part_id'.*--groups none"):
        load_splits(parts_table(tmp_path, cell=lambda n: n // 3 % 2))
    splits = load_splits(parts_table(tmp_path, cell=lambda n: n // 3 if n // 3 % 2 else "one"))
    assert set(splits.test.labels.tolist()) == {1} and "nothing measures them: 'a'" in splits.warnings[-1]


def photos(root, views):
    """30 textures, each saved as all its `views`. The first pixel tells which it is."""
    textures = np.random.default_rng(0).integers(40, 200, (30, 8, 8), dtype=np.uint8)
    for number, texture in enumerate(textures):
        (folder := root / "ab"[number % 2]).mkdir(exist_ok=True, parents=True)
        for at, view in enumerate(views):
            pixels = np.array(view(np.array(Image.fromarray(texture).resize((32, 32)))), np.uint8)
            pixels[0, 0] = number
            Image.fromarray(pixels).save(folder / f"{number:02}-{at}.png")
    return root


NOISE = np.random.default_rng(1).integers(-6, 7, (32, 32))
VIEWS = {
    "copies": [lambda x: x, lambda x: x],
    "near-copies": [lambda x: x, lambda x: x // 2 + np.arange(32), lambda x: x + NOISE],
}


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("memory", ["", "0"])
def test_copies_stay_together_in_both_loaders(tmp_path, monkeypatch, kind, memory):
    monkeypatch.setenv("LIPSHIFT_MEMORY_MB", memory)
    monkeypatch.setenv("LIPSHIFT_DATA", str(tmp_path / "cache"))
    root, size = photos(tmp_path / "set", VIEWS[kind]), len(VIEWS[kind])
    splits = load_splits(root)
    assert are_apart(splits, 1) and len(splits.test) == 6 * size
    assert f"{30 * size} images are 30 groups" in splits.groups_from
    held_out = list(open_samples(root, split="held-out"))
    assert torch.equal(torch.stack([sample.pixels for sample in held_out]), splits.test.images)
    assert [sample.group for sample in held_out] == splits.test.groups.tolist()
    assert torch.equal(load_splits(root, img_size=(5, 5)).test.groups, splits.test.groups)
    assert len(open_samples(root, split="train")) == 24 * size

    earlier = load_splits(root, groups=EARLIER_CUT)
    assert not are_apart(earlier, 1) and earlier.test.groups is None
    streamed = open_samples(root, split="held-out", groups=EARLIER_CUT)
    assert torch.equal(torch.stack([pixels for _, pixels, _ in streamed]), earlier.test.images)


def test_a_stream_finds_its_copies_on_request(tmp_path):
    samples = open_samples(photos(tmp_path, VIEWS["near-copies"]))
    assert samples.groups is None and next(iter(samples)).group is None
    assert samples.with_copies_grouped().subset([0, 2, 3]).groups.tolist() == [0, 0, 3]


def test_look_alike_images_are_cut_as_if_each_stood_alone(tmp_path):
    stripes = np.tile(np.uint8([40, 40, 40, 40, 200, 200, 200, 200]), (32, 4))
    root = photos(tmp_path, [lambda x: stripes + x // 16])
    splits = load_splits(root)
    assert splits.test.groups is None and sides(splits, 1) == sides(load_splits(root, groups=EARLIER_CUT), 1)


def image_set(labels, groups):
    images = torch.zeros(len(labels), 1, 1, 1, dtype=torch.uint8)
    return ImageSet(images, torch.tensor(labels), tuple("abcd"), torch.tensor(groups))


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=40),
    st.sampled_from([0.02, 0.2, 0.9]),
    st.integers(0, 5),
)
def test_a_cut_parts_no_group_and_takes_no_whole_class(pairs, fraction, seed):
    labels, groups = np.array(pairs).T
    chosen = cut(image_set(labels, groups), fraction, seed)
    assert not set(groups[chosen]) & set(groups[~chosen]) and set(labels[~chosen]) == set(labels)


def test_a_group_that_would_swamp_the_cut_stays_out_of_it():
    images = image_set([0] * 100, [0] * 45 + list(range(1, 56)))
    assert {cut(images, 0.2, seed).sum() for seed in range(20)} == {11}
