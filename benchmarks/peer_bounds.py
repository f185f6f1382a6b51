"""Prove the Lipschitz bounds of networks from deel-torchlip and orthogonium, which those take to be 1.

Each is the network of `peers.py`, after some steps of Adam on random images.
"""

import argparse
import json
import time

import torch
from peers import RECIPES

from timm_lipshift import certifiable
from timm_lipshift.bounds import product_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    for name, recipe in RECIPES.items():
        torch.manual_seed(0)
        net, loss = recipe(args.width, 0.25, 0.0)
        optimizer = torch.optim.Adam(net.parameters(), 1e-3)
        for _ in range(args.steps):
            loss(net(torch.rand(8, 3, 32, 32) - 0.5), torch.randint(10, (8,))).backward()
            optimizer.step()
            optimizer.zero_grad()
        started = time.process_time()
        bounds = certifiable(net, (3, 32, 32), mean=0.5).layer_bounds()
        figures = {
            "network": name,
            "assumed": 1,
            "proven": product_up(bound.lipschitz for bound in bounds),
            "cpu_seconds": round(time.process_time() - started, 1),
            "layers": {
                bound.name: round(bound.lipschitz, 5) for bound in bounds if abs(bound.lipschitz - 1) > 1e-4
            },
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
