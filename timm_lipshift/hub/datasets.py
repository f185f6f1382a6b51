"""What a card says about each named data set."""

from typing import NamedTuple


class Dataset(NamedTuple):
    title: str
    hub_id: str | None
    credit: str


_CIFAR_CREDIT = "by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton"

DATASETS = {
    "cifar10": Dataset("CIFAR-10", "uoft-cs/cifar10", _CIFAR_CREDIT),
    "cifar100": Dataset("CIFAR-100", "uoft-cs/cifar100", _CIFAR_CREDIT),
    "tiny-imagenet": Dataset(
        "Tiny ImageNet", "zh-plus/tiny-imagenet", "from Stanford's CS231n course and ImageNet (Deng et al.)"
    ),
    "digits": Dataset("scikit-learn's digits", None, "by E. Alpaydin and C. Kaynak"),
}
