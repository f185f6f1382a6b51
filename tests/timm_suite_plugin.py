"""Let timm's own `test_models.py` see our models, also where it lists models by timm's module names."""

import timm

import timm_lipshift  # noqa: F401

_list_models = timm.list_models


def list_models(*args, **kwargs):
    if isinstance(kwargs.get("module"), list):
        kwargs["module"] = [*kwargs["module"], "lipshift", "lipshiftv2"]
    return _list_models(*args, **kwargs)


timm.list_models = list_models
