"""Tiny training runs, in this process or in real ones that start fast."""

import json
import multiprocessing
import os
import socket
import sys
import threading

import numpy as np
import torch
from safetensors.torch import load_file
from tqdm import tqdm

from lipshift_cli import main
from timm_lipshift.training.loop import Trainer
from timm_lipshift.training.planning import plan_for
from timm_lipshift.training.request import request_for
from timm_lipshift.utils.distributed import World

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["timm_lipshift.training", "sklearn.datasets", "torch._dynamo"])

FAMILIES = {
    "lipshift": ["--config", "lipshift_t", "model.embed_dim=12", "model.depths=[1,1]", "optimizer.lr=3e-3"],
    "lipshiftv2": ["--config", "lipshiftv2_pico", "model.widths=[16,32]", "model.depths=[1,1]"],
}


# Some biases have a true gradient of zero, and AdamW would scale their rounding errors up to whole steps.
CALM = "optimizer.epsilon=1e-3"


def tiny(output, *more, family="lipshiftv2"):
    """Two epochs of three steps, with dropout and crops."""
    settings = "epochs=2 batch_size=480 model.drop_rate=0.2 data.crop_padding=1 runtime.precision=fp32"
    return ["train", "--data", "digits", "--output", str(output), *FAMILIES[family], *settings.split(), *more]


def planned(folder, images, labels, *overrides):
    """Give the plan of `lipshift train --data` for these images."""
    request = request_for([f"data.source={saved(folder, images, labels)}", *overrides], output=folder / "run")
    return plan_for(request, World())


def saved(folder, images, labels):
    np.savez(folder / "train.npz", image=images, label=labels)
    np.savez(folder / "test.npz", image=images[:40], label=labels[:40])
    return str(folder)


def weights(output):
    return load_file(output / "model" / "model.safetensors")


def results(output):
    return json.loads((output / "results.json").read_text())


def losses(output):
    return [epoch["loss"] for epoch in results(output)["history"]]


def assert_same_bits(output, other):
    torch.testing.assert_close(weights(output), weights(other), atol=0, rtol=0)


def before_step(number, action):
    """Give a `Trainer.step` that does something first, at one step."""
    step = Trainer.step

    def patched(self, current):
        if current == number == self.progress.step:  # a trial keeps no count
            action()
        return step(self, current)

    return patched


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def loopback():
    """Keep gloo off the machine's other interfaces."""
    return {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "ACCELERATE_USE_CPU": "true"}


def in_processes(commands, logs, setup=None):
    """Run one command for each rank, as a launcher would. Give the exit statuses, and what each printed.

    `setup(rank)` runs first in each, and must be importable.
    """
    shared = loopback()
    if len(commands) > 1:
        shared |= {"WORLD_SIZE": len(commands), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    paths = [logs / f"rank{rank}.log" for rank in range(len(commands))]
    processes = [
        _CONTEXT.Process(target=_lipshift, args=(command, rank, shared, paths[rank], setup))
        for rank, command in enumerate(commands)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(120)
    finally:
        for process in processes:
            process.kill()
    return [process.exitcode for process in processes], [path.read_text() for path in paths]


def _lipshift(command, rank, environment, log, setup):
    if "WORLD_SIZE" in environment:
        environment |= {"RANK": rank, "LOCAL_RANK": rank}
    os.environ.update({key: str(value) for key, value in environment.items()}, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed process leaks
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if setup:
        setup(rank)
    sys.exit(main(command))
