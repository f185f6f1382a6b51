"""Train a certified classifier in a plain PyTorch loop: `python examples/own_loop.py`."""

import timm
import torch

from timm_lipshift.data import load_splits
from timm_lipshift.training import CertifiedLoss, create_optimizer

EPS, STEPS = 36 / 255, 60

torch.manual_seed(0)
digits = load_splits("digits")
model = timm.create_model("lipshiftv2_pico", in_chans=1, img_size=8, widths=(32, 64), depths=(1, 1))
model.stem.filter.fit(digits.train.images)
loss, optimizer = CertifiedLoss(model, eps=EPS), create_optimizer(model)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

for _ in range(STEPS):
    batch = torch.randint(len(digits.train), (128,))
    x, y = digits.train.images[batch] / 255, digits.train.labels[batch]  # pixels in [0, 1], not normalised
    loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()

label, radius, certified = model.certify(digits.test.images, EPS)
vra = (certified & (label == digits.test.labels)).float().mean()
print(f"Correct and certified: {vra:.1%}")
