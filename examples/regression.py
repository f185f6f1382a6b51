"""Train a network to read the angle of a needle on a dial, and prove how far off it can be made to read."""

import torch
from torch import nn

from timm_lipshift import certifiable

EPS = 0.1
torch.manual_seed(0)


def dials(count):
    """Draw noisy 16x16 pictures of a needle, and give its angles, from -45 to 45 degrees."""
    angles, side = 90 * torch.rand(count, 1) - 45, torch.linspace(-1, 1, 16)
    turn = angles.deg2rad()[:, :, None, None]
    distance = side * turn.cos() + side[:, None] * turn.sin()
    return 0.8 * (-20 * distance**2).exp() + 0.2 * torch.rand(count, 1, 16, 16), angles


class Reader(nn.Sequential):
    def forward(self, x):
        return 45 * super().forward(x.flatten(1))


model = certifiable(Reader(nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 1)), input_size=(1, 16, 16), mean=0.3)

# Weight decay holds the Lipschitz bound down. Any loss will do, since the proof assumes nothing of training.
optimizer = torch.optim.Adam(model.parameters(), 3e-3, weight_decay=1e-3)
for _ in range(400):
    x, angles = dials(64)
    ((model(x) - angles) / 45).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

x, angles = dials(500)
low, high = model.eval().output_bounds(x, EPS)
worst = torch.maximum(high - angles, angles - low)
print(f"Mean error on 500 new dials: {(model(x) - angles).abs().mean():.1f} degrees")
print(f"Under any change up to {EPS}, at most {worst.mean():.1f}; on no dial more than {worst.max():.1f}")
