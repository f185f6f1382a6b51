"""`lipshift doctor` passes here, and each of its checks can fail."""

import tempfile
from contextlib import contextmanager

import pytest
import torch
from packaging.requirements import Requirement

from lipshift_cli import main
from timm_lipshift import Certificate, doctor
from timm_lipshift.doctor import ShippedModel, ShortRun, machine, runs, shipped
from timm_lipshift.errors import CheckFailedError
from timm_lipshift.training import checkpoint

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def nano():
    """With its exact results made before any test meddles."""
    model = ShippedModel("lipshiftv2_nano.cifar10", CPU)
    model.check_radii()
    return model


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")


@contextmanager
def certificates_changed(monkeypatch, change):
    with monkeypatch.context() as patch:
        patch.setattr(Certificate, "to", lambda own, _: own._replace(**change(own)))  # certify's last step
        yield


def test_it_passes_and_leaves_no_files_or_flags(tmp_path, monkeypatch, capsys):
    def flags():
        backends = torch.backends
        return (
            backends.cuda.matmul.fp32_precision,
            backends.mkldnn.matmul.fp32_precision,
            backends.cudnn.benchmark,
        )

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = flags()
    assert main(["doctor"]) == 0
    *lines, last = capsys.readouterr().out.splitlines()
    assert len(lines) == 14 and all(line.startswith("ok ") for line in lines) and last == "All checks passed"
    assert flags() == before
    # PyTorch makes that folder for itself, and leaves it empty.
    assert [path for path in tmp_path.rglob("*") if not path.name.startswith("torchinductor_")] == []


def test_failures_are_named_and_stop_no_other_check(monkeypatch, capsys):
    def crash(*_, **__):
        raise RuntimeError("no kernel\nimage")

    monkeypatch.setattr(runs, "train", crash)
    monkeypatch.setattr(doctor, "_MODELS", ["lipshiftv2_nano.cifar10"])
    assert main(["doctor"]) == 1
    out, err = capsys.readouterr()
    assert "FAILED training lipshift: RuntimeError: no kernel image (test_doctor.py" in out
    assert out.splitlines()[-1].startswith("ok     speed") and "images a second" in out
    assert "4 check(s) failed: training lipshiftv2; resume lipshiftv2; training lipshift; resume" in err


def test_a_bad_setting_or_a_launcher_is_bad_input(monkeypatch, capsys):
    assert main(["doctor", "runtime.precison=fp32"]) == 2
    out, err = capsys.readouterr()
    assert not out and "Did you mean runtime.precision" in err
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["doctor"]) == 2 and "one process" in capsys.readouterr().err


def test_an_old_version_fails_but_a_vendors_build_does_not(monkeypatch):
    monkeypatch.setattr(machine, "requirements", lambda: [Requirement("torch>=2.9"), Requirement("absent")])
    monkeypatch.setattr(machine, "installed_version", {"torch": "2.9.0a0+vendor"}.get)
    assert doctor.check_versions().endswith("Not installed: absent")
    monkeypatch.setattr(machine, "installed_version", {"torch": "2.8.0"}.get)
    with pytest.raises(CheckFailedError, match=r"torch is 2\.8\.0, and must be >=2\.9"):
        doctor.check_versions()


def test_a_gpu_that_torch_cannot_use_fails_unless_it_was_hidden(monkeypatch):
    monkeypatch.setattr(machine, "_gpu_of_the_driver", lambda: "Some Card")
    for name in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(CheckFailedError, match="nvidia-smi lists Some Card"):
        doctor.check_device(CPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert doctor.check_device(CPU).startswith("cpu")


def test_training_fails_if_it_learns_nothing_or_runs_elsewhere(tmp_path, on_cpu):
    run = ShortRun(
        "lipshiftv2", ["max_steps=1", "optimizer.lr=1e-9", "optimizer.orthogonal_lr=1e-9"], tmp_path, CPU
    )
    with pytest.raises(CheckFailedError, match="learned too little"):
        run.check_training()
    run.device = torch.device("cuda")
    with pytest.raises(CheckFailedError, match="ran on cpu, and not on cuda"):
        run.check_training()


def test_a_gpu_is_also_checked_compiled_unless_the_user_chose(tmp_path, monkeypatch):
    def compiled(*overrides):
        checks = doctor._checks(tmp_path, overrides)
        return [check.__self__.config.runtime.compile for name, check in checks if "compiled" in name]

    monkeypatch.setattr(doctor, "best_device", lambda: torch.device("cuda"))
    assert compiled() == [True, True] and not compiled("runtime.compile=false")


def test_a_compiler_that_fails_is_named(tmp_path, monkeypatch, on_cpu):
    monkeypatch.setattr("timm_lipshift.training.runtime.compiled_or_eager", lambda *_: None)
    run = ShortRun("lipshiftv2", ["runtime.compile=true"], tmp_path, CPU)
    assert "torch.compile fails here" in run.check_training()


def test_resume_fails_if_the_optimisers_state_is_lost(tmp_path, monkeypatch, on_cpu):
    restore = checkpoint.restore

    def forgetful(output, modules, optimizer):
        restore(output, modules, optimizer)
        optimizer.state.clear()

    monkeypatch.setattr(checkpoint, "restore", forgetful)
    with pytest.raises(CheckFailedError, match="weights differ"):
        ShortRun("lipshiftv2", ["epochs=2", "batch_size=512"], tmp_path, CPU).check_resume()


def test_only_a_device_may_drift_and_only_a_little():
    weights, device = torch.ones(4, dtype=torch.float64), torch.device("cuda")
    assert "bit-identical" in runs.compare(weights, weights, device)
    assert "by up to 1.0e-06" in runs.compare(weights, weights + 1e-6, device)
    for change, where in [(1e-6, CPU), (0.5, device), (torch.nan, device)]:
        with pytest.raises(CheckFailedError, match="weights differ"):
            runs.compare(weights, weights + change, where)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: {"radius": own.radius + 0.01}, "exceeds the exact path's"),
        (lambda own: {"radius": own.radius * torch.nan}, "exceeds the exact path's"),
        (lambda own: {"radius": own.radius * 0}, "too far apart"),
        (lambda own: {"label": own.label + 1}, "not those of the exact path"),
    ],
)
def test_wrong_certificates_fail(nano, monkeypatch, change, message):
    with certificates_changed(monkeypatch, change), pytest.raises(CheckFailedError, match=message):
        nano.check_radii()


def test_logits_as_coarse_as_tf32_fail(nano, monkeypatch):
    logits = shipped._logits
    monkeypatch.setattr(
        shipped,
        "_logits",
        lambda model, x, exact: logits(model, x if exact else x.half().float(), exact),
    )
    with pytest.raises(CheckFailedError, match="too far apart"):
        nano.check_radii()


def test_radii_that_follow_the_callers_flags_fail(nano, monkeypatch):
    def change(own):
        is_on = torch.backends.cuda.matmul.fp32_precision == "tf32" and torch.backends.cudnn.benchmark
        return {"radius": own.radius - 1e-4 * is_on}

    with certificates_changed(monkeypatch, change):
        assert "logits within" in nano.check_radii()
        with pytest.raises(CheckFailedError, match=r"flags move a radius by 1\.0e-04"):
            nano.check_radii_with_fast_flags()


def test_the_attack_fails_on_a_false_radius_or_without_gradients(nano, monkeypatch):
    with (
        certificates_changed(monkeypatch, lambda own: {"radius": own.radius * 9}),
        pytest.raises(CheckFailedError, match="broken"),
    ):
        ShippedModel(nano.name, CPU).check_attack()
    for name in ("pgd_l2", "minimum_norm_l2"):
        monkeypatch.setattr(shipped, name, lambda model, x, *_: x)
    with pytest.raises(CheckFailedError, match="changed no label"):
        nano.check_attack()
