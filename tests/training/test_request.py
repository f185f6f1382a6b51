"""From a command's words to its recipe and its folder."""

import pytest

from timm_lipshift.training.request import request_for


@pytest.mark.parametrize(
    ("model", "more", "form"),
    [
        ("lipshift_t", "", "compact"),
        ("lipshift_b", "epochs=3 optimizer.lr=1e-3", "compact"),
        ("lipshift_t", "model.form=compact model.embed_dim=48", "compact"),
        ("lipshift_t", "model.compact_depths=[1,1,1,1]", "compact"),
        ("lipshift_t", "model.form=dense", "dense"),
        ("lipshift_t", "model.depths=[0,1]", "dense"),
        ("lipshift_t", "optimizer.name=adamw", "dense"),
    ],
)
def test_the_compact_form_is_the_default_unless_the_settings_are_the_dense_ones(model, more, form):
    request = request_for([f"model.name={model}", *more.split()])
    assert request.config.model.form == form and request.output.name == request.config.model.name == model
    assert request.config.optimizer.name == {"compact": "orthogonal", "dense": "adamw"}[form]
    assert request.is_open("batch_size") and not request.is_open("model.name")


def test_a_named_recipe_leaves_nothing_open():
    request = request_for([], "lipshift_t")
    assert (request.config.model.form, request.output.name) == ("dense", "lipshift_t")
    assert request.choosing({"epochs": 1}) == request


@pytest.mark.parametrize("model", ["runs/parts", "runs/parts/model/", "hf-hub:me/parts"])
def test_fine_tuning_gets_a_folder_of_its_own(model):
    assert request_for([f"model.name={model}"]).output.name == "parts-tuned"
