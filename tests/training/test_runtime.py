"""What a launcher, a container or an older torch does to a run."""

import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from accelerate.utils.other import is_compiled_module
from tiny_runs import in_processes, tiny

from lipshift_cli import main
from timm_lipshift.errors import InputError
from timm_lipshift.training import graphs, load_config, planning, run, runtime
from timm_lipshift.utils import distributed


def test_the_launchers_dynamo_backend_compiles_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    with runtime.process_restored():
        trainer = run.prepare(load_config("demo", ["max_steps=1"]), tmp_path)
        assert not is_compiled_module(trainer.prepared)
    assert main(tiny(tmp_path, "max_steps=1")) == 0
    assert "'eager', is not used: runtime.compile=true" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("launched", "taken", "expected"),
    [
        (
            "no",
            "bf16",
            "Training in bf16, although accelerate's mixed_precision is 'no': runtime.precision=fp32",
        ),
        ("fp8", "fp32", "Training in fp32, although accelerate's mixed_precision is 'fp8'."),
        ("no", "fp32", ""),
        ("bf16", "bf16", ""),
        ("", "bf16", ""),
    ],
)
def test_a_run_says_when_its_precision_is_not_the_launchers(monkeypatch, launched, taken, expected):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "NO")
    said = "".join(runtime.launcher_notes({"precision": taken}))
    assert said.startswith(expected) and bool(said) == bool(expected)


def test_cublas_is_made_deterministic_before_the_teacher_works(tmp_path, monkeypatch):
    def teach(*_):
        raise InputError(os.environ.get("CUBLAS_WORKSPACE_CONFIG", "unset"))

    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    monkeypatch.setattr(planning, "teach", teach)
    with pytest.raises(InputError, match=":4096:8"):
        run.train(load_config("demo", ["runtime.deterministic=true", "data.teacher=any"]), tmp_path)
    assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ


def wrong_interface(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"


def test_gloo_without_an_interface_names_the_remedy(tmp_path):
    statuses, shown = in_processes([tiny(tmp_path / "run")] * 2, tmp_path, wrong_interface)
    assert statuses == [2, 2], shown
    assert "Set GLOO_SOCKET_IFNAME" in shown[0] and "Traceback" not in "".join(shown)


def test_so_does_the_group_beside_nccl(monkeypatch):
    def new_group(**_):
        raise RuntimeError("Gloo connectFullMesh failed")

    monkeypatch.setattr(distributed, "dist", SimpleNamespace(get_backend=lambda: "nccl", new_group=new_group))
    with pytest.raises(InputError, match="connectFullMesh failed. Set GLOO_SOCKET_IFNAME"):
        distributed._host_group(object())


def test_a_failed_capture_leaves_nothing_capturing(monkeypatch):
    """A stand-in for torch 2.11, whose `capture_end` raises before it tidies up."""
    now, failures = {"stream": "caller", "generator": "free", "pools": set()}, []

    @contextmanager
    def graph(_, pool, stream, **options):
        now.update(stream="side", generator="capturing", pools={pool})
        yield
        raise RuntimeError("operation failed due to a previous error during capture")

    generator = SimpleNamespace(
        clone_state=lambda: now["generator"], graphsafe_set_state=lambda state: now.update(generator=state)
    )
    cuda = {
        "graph": graph,
        "CUDAGraph": object,
        "Stream": nullcontext,
        "graph_pool_handle": lambda: (0, 1),
        "default_generators": [generator],
        "current_device": lambda: 0,
        "current_stream": lambda: now["stream"],
        "set_stream": lambda stream: now.update(stream=stream),
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda _, pool: now["pools"].remove(pool), False)
    monkeypatch.setattr(graphs, "_EAGER_CALLS", 0)
    assert graphs.CudaGraphed(torch.neg, failures.append)(torch.ones(())) == -1 and len(failures) == 1
    assert now == {"stream": "caller", "generator": "free", "pools": set()}
