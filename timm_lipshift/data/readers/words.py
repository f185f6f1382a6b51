"""The words by which folders, files and cells name a split."""

import re

from ..classes import wording
from ..table import SPLIT_NAMES

TRAIN_OR_VAL = "trainval"
"""A list of both. Its images train, unless another list puts them in validation."""

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "evaluation", "holdout"), "test"),
}


def split_of_word(word: str) -> str | None:
    return _SPLITS.get(wording(word))


def split_named(name: str) -> str | None:
    """The same, but `valid` and `validation` stay as they are, since results are filed under them."""
    return name.lower() if name.lower() in SPLIT_NAMES else split_of_word(name)


def split_in_name(name: str) -> str | None:
    """The one split in a name such as `seg_train`, `TestImages.txt` or `trainlist01.txt`."""
    words = re.findall(
        "[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("trainval", "train val")
    )
    splits = {split_of_word(re.sub("(list|set|data|images)$", "", word)) for word in words} - {None}
    return TRAIN_OR_VAL if splits == {"train", "val"} else splits.pop() if len(splits) == 1 else None


def split_of_folder(name: str) -> str | None:
    split = split_named(name) or split_in_name(name)
    return "train" if split == TRAIN_OR_VAL else split
