import os
import socket
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from hub_support import NANO, TINY, cards_script, write_run
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http
from loopback_hub import TOKEN, LoopbackHub
from reference import small_model
from safetensors.torch import save_file

from timm_lipshift.hub import records
from timm_lipshift.models.shipped import SHIPPED, Shipped


@pytest.fixture(autouse=True)
def reachable(monkeypatch):
    """The only addresses that a test here can connect to: none, until it starts a hub."""
    addresses, refused, connect = [], [], socket.create_connection

    def guarded(address, *arguments, **options):
        if tuple(address) not in addresses:
            refused.append(address)
            raise OSError(f"This test may not connect to {address}")
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", guarded)
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("HF_", "HUGGING", "LIPSHIFT_HUB")):
            monkeypatch.delenv(name)
    yield addresses
    assert not refused  # the client swallows some connection errors


@pytest.fixture
def hub(reachable, monkeypatch, tmp_path):
    """Point the real client at a loopback server. It read its variables on import, so set their results."""
    server = LoopbackHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    reachable.append(server.server_address)
    home = tmp_path / "hf-home"
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_STORED_TOKENS_PATH": str(home / "stored_tokens"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    # Older clients have no such file.
    monkeypatch.setattr(constants, "AGENT_HARNESSES_PATH", str(home / "harnesses.json"), raising=False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    if transformers_hub := sys.modules.get("transformers.utils.hub"):
        monkeypatch.setattr(transformers_hub, "_hf_api", None, raising=False)
    for module in (_http, file_download):  # retry at once
        monkeypatch.setattr(module, "time", SimpleNamespace(**{**vars(time), "sleep": lambda _: None}))
    huggingface_hub.close_session()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


@dataclass(frozen=True)
class StandIn(Shipped):
    file: Path = Path()

    @property
    def path(self):
        return self.file


@pytest.fixture
def stand_ins(monkeypatch, tmp_path):
    """Ship two small checkpoints in place of the real ones: one whole, and one a core that is expanded."""
    nano = {"widths": (16, 24), "depths": (1, 1), "patch_size": 4, "input_filter": False}
    entries = {
        NANO: (nano, small_model("lipshiftv2", img_size=32, num_classes=10, **nano)),
        TINY: (
            {"embed_dim": 12, "depths": (0, 0, 2)},
            small_model(
                "lipshift",
                embed_dim=4,
                depths=(0, 0, 1),
                num_classes=10,
                input_filter=False,
                skip_gains=False,
            ),
        ),
    }
    real = dict(SHIPPED)
    SHIPPED.clear()
    for name, (arguments, model) in entries.items():
        SHIPPED[name] = StandIn(name, arguments=arguments, file=tmp_path / f"{name}.safetensors")
        save_file(model.state_dict(), SHIPPED[name].path, metadata={"so that": "a re-export would differ"})
    monkeypatch.setattr(records, "cards_folder", lambda: tmp_path / "hub_cards")
    yield SHIPPED
    SHIPPED.clear()
    SHIPPED.update(real)


@pytest.fixture
def measured(stand_ins, tmp_path):
    """The stand-ins with their cards. Gives the arguments that measured them."""
    images = torch.randint(256, (20, 32, 32, 3), dtype=torch.uint8)
    np.savez(tmp_path / "test.npz", image=images.numpy(), label=np.arange(20) % 10)
    run = write_run(tmp_path / "lipshiftv2_nano", recipe="lipshiftv2_nano")
    arguments = ["--data", tmp_path / "test.npz", "--run", run, "--hardware", "two cores"]
    for name in stand_ins:
        assert cards_script(name, *arguments, "--note", f"All of {name}.") == 0
    return arguments
