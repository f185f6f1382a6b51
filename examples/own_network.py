"""Train a plain PyTorch network on handwritten digits, and certify it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from timm_lipshift import certifiable

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)

net = nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10))
model = certifiable(net, input_size=(1, 8, 8), mean=0.3, std=0.4)

# The model shares the network's parameters. Weight decay is a crude way to hold the bound down.
optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.01)
for batch in torch.randint(1500, (150, 64)):
    nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
    optimizer.step()
    optimizer.zero_grad()

label, radius, certified = model.certify(images[1500:], eps=0.2, exact=True)
vra = float((certified & (label == labels[1500:])).float().mean())
print(f"Lipschitz bound {model.lipschitz_constant():.1f}; correct and certified at radius 0.2: {vra:.1%}")
