"""A small exported model, and a folder of images for it, with names that need care."""

import numpy as np
import torch
from PIL import Image
from reference import small_model

from timm_lipshift.hub import export_model

CLASSES = ['<b>&"', "=1+1", "naïve 猫"]


def make_model(folder, classes=CLASSES):
    """Its predictions are spread over the classes, with radii around 0.1."""
    model = small_model("lipshiftv2", 0, num_classes=len(classes), widths=(12, 48))
    model.head.fc.bias.data -= model(torch.rand(200, 3, 8, 8)).mean(0).detach()
    export_model(model, folder, classes)
    return model


def make_photos(folder, model, count=12):
    """All but the first lie in the folder of the class that the model gives them."""
    for index, image in enumerate(torch.randint(256, (count, 3, 8, 8), dtype=torch.uint8)):
        label = (int(model.certify(image).label) + (index == 0)) % len(CLASSES)
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(image.permute(1, 2, 0))).save(folder / CLASSES[label] / f"{index}.png")
