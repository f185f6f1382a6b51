"""Attack every certified test image with l2 PGD, at its own radius. Exit with 1 if any label changes."""

import argparse
import sys

from timm_lipshift.audit import pgd_l2
from timm_lipshift.data import load_splits
from timm_lipshift.hub import load_model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an exported folder")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    model = load_model(args.model).requires_grad_(False)
    attacked = flipped = others = others_flipped = 0
    for pixels in load_splits(args.data).test.images.split(250):
        x = pixels / 255
        label, radius, certified = model.certify(x)
        # The others are attacked at 36/255, to show that the attack can succeed.
        worst = pgd_l2(model, x, label, radius.clamp_min(36 / 255), args.steps)
        changed = model(worst).argmax(1) != label
        attacked, flipped = attacked + int(certified.sum()), flipped + int(changed[certified].sum())
        others, others_flipped = (
            others + int((~certified).sum()),
            others_flipped + int(changed[~certified].sum()),
        )
    print(f"certified: {flipped} of {attacked} flipped; not certified: {others_flipped} of {others} flipped")
    return int(flipped > 0)


if __name__ == "__main__":
    sys.exit(main())
