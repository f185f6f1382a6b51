"""Tiny random teachers in local folders, and images that even they can tell apart."""

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.models._hub import save_for_hf

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def save_timm(folder, name="test_convnext"):
    model = timm.create_model(name, pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    save_for_hf(model, folder, safe_serialization=True)
    return str(folder)


def save_transformers(folder, kind="dinov2"):
    import transformers as tf

    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    vision = {**small, "image_size": 32, "patch_size": 8}
    model = {
        "dinov2": lambda: tf.Dinov2Model(tf.Dinov2Config(**vision)),
        "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**vision)),
        "resnet": lambda: tf.ResNetModel(tf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])),
        "clip": lambda: tf.CLIPModel(tf.CLIPConfig(text_config={**small}, vision_config=vision)),
        "vit_mae": lambda: tf.ViTMAEModel(tf.ViTMAEConfig(**vision)),
        "mobilevit": lambda: tf.MobileViTModel(
            tf.MobileViTConfig(
                image_size=64, hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7, initializer_range=0.3
            )
        ),
        "bert": lambda: tf.BertModel(tf.BertConfig(**small, vocab_size=8)),
    }[kind]()
    model.save_pretrained(folder)
    return str(folder)


def pictures(colour, count, side=24):
    """uint8 NCHW: one colour under a smooth pattern of each image's own."""
    pattern = F.interpolate(torch.randn(count, 1, 6, 6), (side, side), mode="bicubic")
    return (torch.tensor(colour).view(1, 3, 1, 1) + 15 * pattern).clamp(0, 255).to(torch.uint8)


def save_pictures(folder, images, prefix="", suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(np.asarray(image.permute(1, 2, 0))).save(folder / f"{prefix}{index}{suffix}")
