"""Store a run's weights in the package, in float16, under a shipped name. Then measure them with cards.py."""

import argparse

from safetensors.torch import save_file

from timm_lipshift.models import LipShiFT, class_names, open_model
from timm_lipshift.models.placement import compact_inside
from timm_lipshift.models.shipped import SHIPPED
from timm_lipshift.models.widening import with_unit_gain
from timm_lipshift.utils.atomic import atomic_write


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("name", choices=SHIPPED)
    args = parser.parse_args()
    model, shipped = open_model(args.run), SHIPPED[args.name]
    if list(class_names(model)) != shipped.pretrained_cfg()["label_names"]:
        parser.error(f"the classes of {args.run} are not those of {args.name}")
    state = model.state_dict()
    if isinstance(model, LipShiFT):
        compact = compact_inside(model)
        state = compact.state_dict() if compact else with_unit_gain(state)
    with atomic_write(shipped.path) as draft:
        save_file({name: tensor.half().contiguous() for name, tensor in state.items()}, draft)


if __name__ == "__main__":
    main()
