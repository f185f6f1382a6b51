"""Export the start of the backbone's training: lipshift_t.tiny_imagenet_v2's weights, in lipshiftv2_photo.

The two differ only in centring across channels, which training soon makes up for. The head keeps the rows of
Tiny ImageNet's classes, and gains random ones for the data's other classes.
"""

import argparse
from typing import cast

import timm
import torch

from timm_lipshift.data import load_splits
from timm_lipshift.hub import export_model
from timm_lipshift.models import CertifiedModel, class_names, open_model
from timm_lipshift.models.placement import compact_inside
from timm_lipshift.training.starting import separate_means_from_biases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the backbone's images at 64 pixels, with WordNet ids for classes")
    parser.add_argument("folder")
    args = parser.parse_args()
    torch.manual_seed(0)
    trained, images = open_model("lipshift_t.tiny_imagenet_v2"), load_splits(args.data).train
    compact, sample = compact_inside(trained), images.images[torch.randperm(len(images))[:512]] / 255
    assert compact, "those weights are placed"
    separate_means_from_biases(compact, sample)

    built = timm.create_model("lipshiftv2_photo", img_size=trained.img_size, num_classes=len(images.classes))
    start = cast(CertifiedModel, built)
    weights, rows = compact.state_dict(), [images.classes.index(name) for name in class_names(trained)]
    for key, fresh in start.get_classifier().state_dict(prefix="head.fc.").items():
        fresh[rows] = weights[key]
        weights[key] = fresh
    start.load_state_dict(weights)
    with torch.no_grad():
        for _ in range(3):  # in training mode, so that the running means follow
            start(sample)
        start.get_parameter("head.fc.bias").sub_(start.eval()(sample).mean(0))
    export_model(start, args.folder, images.classes)


if __name__ == "__main__":
    main()
