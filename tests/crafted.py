"""Weights whose float32 rounding exceeds the tested allowance."""

import timm
import torch


@torch.no_grad()
def crafted(width):
    """One large activation opens a sum and cancels at its end. The terms between all round one way."""
    model = timm.create_model("lipshiftv2_pico", widths=(width, 16), depths=(0, 0), num_classes=2).eval()
    first, second, head = model.stages[0][0], model.stages[1][0], model.head.fc
    for weight in (*first.parameters(), *second.parameters(), *head.parameters()):
        weight.zero_()
    sign, x = torch.where(torch.arange(width) % 2 == 0, 1.0, -1.0), torch.full((1, 3, 32, 32), 128 / 255)
    first.conv.weight[1:] = (sign[1:] * 2**-7).view(-1, 1, 1, 1)
    first.center.bias[:] = 0.5 * (1 + 4e-6 * sign) - first.conv(model.stem(x))[0, :, 0, 0]
    first.center.bias[0] = 1.25 * 2.0**14
    row = second.conv.weight[15]
    row[:] = (sign * 2**-9).view(-1, 1, 1)
    row[:, 1, 1], row[0] = 0, 0
    row[0, 0, 0], row[0, 1, 1] = 1, -1
    head.weight[0, 15], head.weight[1, 15], head.bias[0], head.bias[1] = 1, -1, -0.01, 0.01
    return model, x
