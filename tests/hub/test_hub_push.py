"""Push with the real client to a loopback server, and load from it."""

import hashlib
import json

import numpy as np
import pytest
import timm
import torch
import yaml
from hub_support import (
    NANO,
    ODD_NAMES,
    TINY,
    assert_same_model,
    code_blocks,
    exported,
    run_snippets,
    write_run,
)
from huggingface_hub import ModelCard, constants
from loopback_hub import READ_TOKEN, Repo
from PIL import Image
from safetensors.torch import load_file, save_file

from lipshift_cli import main
from timm_lipshift.audit import Predictor
from timm_lipshift.errors import CheckFailedError, InputError
from timm_lipshift.hub import check_push_access, export_model, load_model, push, push_model, records
from timm_lipshift.models import class_names, open_model, weights_digest
from timm_lipshift.training import load_config

REPO = "alice/model"
FILES = {"README.md", "config.json", "model.safetensors"}


@pytest.fixture
def folder(tmp_path):
    exported(tmp_path / "run/model")
    return tmp_path / "run/model"


def card_of(hub, repo=REPO):
    return hub.repos[repo].files["README.md"].decode()


def fails(capsys, arguments, status, message):
    assert main(list(map(str, arguments))) == status
    out, err = capsys.readouterr()
    assert not out and err.count("lipshift: ") == 1 and message in err.partition("lipshift: ")[2]


def assert_pipeline_agrees(repo, model, names):
    from transformers import pipeline

    pixels = np.random.default_rng(0).integers(256, size=(*model.img_size, 3), dtype=np.uint8)
    scores = pipeline("image-classification", model=repo)(Image.fromarray(pixels), top_k=len(names))
    expected = model(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)[0].softmax(0)
    assert {item["label"]: item["score"] for item in scores} == pytest.approx(
        dict(zip(names, expected.tolist(), strict=True)), abs=1e-6
    )


@pytest.mark.parametrize("family", ["lipshift", "lipshiftv2"])
def test_one_commit_gives_the_same_model_in_timm_and_transformers(hub, family, tmp_path, capsys):
    model = exported(tmp_path / "export", family, img_size=(8, 12))
    assert main(["push", str(tmp_path / "export"), REPO]) == 0
    assert capsys.readouterr().out == f"{hub.url}/{REPO}\n"
    repo = hub.repos[REPO]
    assert (repo.pushes, set(repo.files), repo.private) == (1, FILES, True)
    assert_same_model(timm.create_model(f"hf-hub:{REPO}", pretrained=True), model, ODD_NAMES)
    assert_pipeline_agrees(REPO, model, ODD_NAMES)

    card = card_of(hub)
    assert (
        weights_digest(model) in card and hashlib.sha256(repo.files["model.safetensors"]).hexdigest() in card
    )
    names = run_snippets(card)
    assert names["name"] == names["scores"][0]["label"] and names["pixels"].shape == (3, 8, 12)


def test_a_grey_model_has_a_snippet_that_runs_and_a_bare_name_goes_to_the_user(hub, tmp_path):
    exported(tmp_path / "export", in_chans=1)
    assert push_model(tmp_path / "export", "model") == f"{hub.url}/{REPO}"
    assert f'"hf-hub:{REPO}"' in card_of(hub) and run_snippets(card_of(hub))["name"] in ODD_NAMES


def test_a_second_push_refreshes_the_card_and_the_first_stays_at_its_revision(hub, folder):
    first = load_model(folder)
    push_model(folder, REPO)
    revision, second = hub.repos[REPO].head, exported(folder)
    push_model(folder, REPO)
    assert weights_digest(second) in card_of(hub) and weights_digest(first) not in card_of(hub)
    assert_same_model(open_model(f"hf-hub:{REPO}@{revision}"), first)
    assert_same_model(open_model(f"hf-hub:{REPO}"), second, ODD_NAMES)


def test_the_cache_serves_when_the_hub_is_down_or_the_client_offline(hub, folder, monkeypatch):
    push_model(folder, REPO)
    online = open_model(f"hf-hub:{REPO}")
    hub.hangs_up = True
    assert_same_model(open_model(f"hf-hub:{REPO}"), online)
    assert Predictor(f"hf-hub:{REPO}").abstention is None
    with pytest.raises(InputError, match="Cannot load"):
        open_model("hf-hub:alice/never-fetched")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert_same_model(open_model(f"hf-hub:{REPO}"), online)
    with pytest.raises(InputError, match="offline"):
        push_model(folder, REPO)
    assert not hub.requests


def test_a_cut_download_is_retried_and_never_cached(hub, folder):
    push_model(folder, REPO)
    hub.cuts = 100
    with pytest.raises(InputError, match=f"Cannot load the model hf-hub:{REPO}"):
        open_model(f"hf-hub:{REPO}")
    hub.cuts = 1
    assert_same_model(open_model(f"hf-hub:{REPO}"), load_model(folder))
    assert hub.cuts == 0


def test_a_missing_repo_is_bad_input(hub, capsys):
    fails(capsys, ["push", "hf-hub:alice/absent", REPO], 2, "Cannot load the model hf-hub:alice/absent")
    with pytest.raises(InputError, match="Repository Not Found"):
        open_model("hf-hub:alice/absent")
    assert not hub.repos


def test_a_pickle_goes_up_as_safetensors_and_stale_weights_go(hub, folder):
    model = load_model(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (folder / "diary.txt").write_text("not for the Hub")
    hub.repos[REPO] = Repo()
    hub.repos[REPO].commit(dict.fromkeys(["pytorch_model.bin", "expanded.safetensors", "LICENSE"], b"old"))
    push_model(folder, REPO)
    assert set(hub.repos[REPO].files) == {*FILES, "LICENSE"}
    assert_same_model(open_model(f"hf-hub:{REPO}"), model)


def test_a_new_repo_is_private_unless_asked_and_an_existing_one_stays_as_it_is(hub, folder, capsys):
    for name, flags in (("alice/closed", []), ("alice/open", ["--public"])):
        assert main(["push", str(folder), name, *flags]) == main(["push", str(folder), name]) == 0
        assert (hub.repos[name].private, hub.repos[name].pushes) == (not flags, 2)
    capsys.readouterr()
    fails(capsys, ["push", folder, "alice/closed", "--public"], 2, "exists and is private")
    assert hub.repos["alice/closed"].private and hub.repos["alice/closed"].pushes == 2


@pytest.mark.parametrize(
    ("licence", "expected"),
    [("MIT", ("mit", None)), ("openrail++", ("openrail++", None)), ("Acme EULA 2", ("other", "acme-eula-2"))],
)
def test_a_licence_off_the_hubs_list_is_named_under_other(hub, folder, licence, expected):
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"]["license"] = licence
    (folder / "config.json").write_text(json.dumps(config))
    push_model(folder, REPO)
    data = ModelCard(card_of(hub)).data
    assert (data.license, data.license_name) == expected


def test_private_stays_private_and_never_reaches_a_public_repo(hub, folder, capsys, monkeypatch):
    hub.repos["alice/public"] = Repo()
    fails(capsys, ["push", folder, "alice/public", "--private"], 2, "exists and is public")
    assert not hub.blobs and not hub.repos["alice/public"].pushes
    assert main(["push", str(folder), REPO, "--private"]) == 0
    push_model(folder, REPO)
    assert hub.repos[REPO].private and hub.repos[REPO].pushes == 2
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="Repository Not Found"):
        open_model(f"hf-hub:{REPO}")


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", REPO, "there is no Hugging Face token"),
        ("hf_expired", REPO, "refused the token"),
        (READ_TOKEN, REPO, "may not write"),
        (READ_TOKEN, "alice/existing", "may not write"),
        (None, "bob/model", "may not write"),
        (None, "bob/existing", "may not write"),
        (None, "alice/model/extra", "is not a Hub repo"),
        (None, f"hf-hub:{REPO}", "is not a Hub repo"),
    ],
)
def test_access_is_refused_with_its_cause(hub, folder, monkeypatch, capsys, token, repo, message):
    hub.repos.update({"alice/existing": Repo(), "bob/existing": Repo()})
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=message):
        check_push_access(repo)
    fails(capsys, ["push", folder, repo], 2, message)
    assert len(hub.repos) == 2 and not hub.blobs


@pytest.mark.parametrize("step", ["create", "auth-check", "validate", "preupload", "blobs", "commit"])
def test_a_server_error_commits_nothing_and_a_retry_works(hub, folder, capsys, step):
    hub.broken = step
    fails(capsys, ["push", folder, REPO], 2, "server error 500")
    assert not any(repo.pushes for repo in hub.repos.values())
    hub.broken = None
    push_model(folder, REPO)
    assert set(hub.repos[REPO].files) == FILES


@pytest.mark.parametrize("arguments", [[], ["x"], ["x", "--all", "lab"], ["--all", "lab/x"], ["--all", ""]])
def test_wrong_arguments_are_named(hub, capsys, arguments):
    assert main(["push", *arguments]) == 2
    assert "namespace" in capsys.readouterr().err.lower() and not hub.requests


def test_what_cannot_be_proven_is_not_pushed(hub, folder, capsys):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["stages.0.1.conv.weight"][0] = torch.nan
    save_file(weights, folder / "model.safetensors")
    fails(capsys, ["push", folder, REPO], 1, "Cannot certify 'stages.0.1.conv'")
    export_model(timm.create_model("lipshiftv2_pico", widths=(8, 8), depths=(1, 1), num_classes=0), folder)
    fails(capsys, ["push", folder, REPO], 1, "no classifier")
    assert not hub.requests


def test_an_export_that_loads_as_something_else_is_not_pushed(hub, folder, monkeypatch):
    monkeypatch.setattr(push, "export_model", lambda model, into, classes: exported(into))
    with pytest.raises(CheckFailedError, match="different weights"):
        push_model(folder, REPO)
    assert not hub.requests


def test_a_run_feeds_its_card_without_its_paths(hub, folder, tmp_path):
    overrides = ["data.source=secret-photos", f"data.generated={tmp_path}/secret.npz", "model.name=secret"]
    run = write_run(
        folder.parent, load_model(folder), overrides=overrides, fine_tuned_from={"source": "secret"}
    )
    for source in (run, folder, f"local-dir:{folder}"):
        push_model(source, REPO)
        card = card_of(hub)
        assert [result.metric_value for result in ModelCard(card).data.eval_results] == [0.8125, 0.625]
    for content in hub.repos[REPO].files.values():
        assert b"secret" not in content and str(tmp_path).encode() not in content
    (tmp_path / "again.yaml").write_text(*code_blocks(card, "yaml"))
    assert load_config(tmp_path / "again.yaml", overrides) == load_config(run / "config.yaml")
    assert "10 min, on CPU, 2 thread(s)" in card and "Fine-tuned from local weights" in card


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"weights_sha256": "0" * 64}, "is about other weights"),
        ({"weights_sha256": None}, "holds no hash of its weights"),
        ({"vra": 62.5}, "vra"),
    ],
)
def test_results_that_are_not_of_these_weights_stay_off_the_card(hub, folder, caplog, changes, warning):
    push_model(write_run(folder.parent, load_model(folder), **changes), REPO)
    card = card_of(hub)
    assert warning in caplog.text and "No accuracy is on record" in card
    assert "model-index" not in card and "## Training" not in card


def test_another_runs_config_stays_off_the_card(hub, folder, caplog):
    run = write_run(folder.parent, load_model(folder))
    (run / "config.yaml").write_text(yaml.safe_dump(load_config("paper_cifar10").model_dump()))
    push_model(run, REPO)
    assert "not this run's config" in caplog.text
    assert "81.25%" in card_of(hub) and not code_blocks(card_of(hub), "yaml")


def test_an_export_carries_no_old_names_and_no_paths(stand_ins, tmp_path):
    model = records.open_packaged(NANO)
    model.pretrained_cfg.update(label_descriptions={"airplane": "flies"}, notes=(str(tmp_path),))
    new = tuple("abcdefghij")
    model.head.fc.bias.data += 1
    for classes, expected in ((new, new), (None, tuple("0123456789"))):
        export_model(model, tmp_path / "export", classes)
        config = (tmp_path / "export/config.json").read_text()
        assert "airplane" not in config and str(tmp_path) not in config and "cifar10" not in config
        assert class_names(load_model(tmp_path / "export")) == expected
    assert class_names(model)[0] == "airplane"


def test_all_publishes_the_packaged_files_which_the_namespace_then_serves(
    hub, measured, stand_ins, monkeypatch, capsys
):
    monkeypatch.setenv("LIPSHIFT_HUB_NAMESPACE", "lab")
    capsys.readouterr()
    assert main(["push", "--all", "lab"]) == 0
    assert capsys.readouterr().out.split() == [f"{hub.url}/lab/{name}" for name in stand_ins]
    assert not any("/resolve/" in request for request in hub.requests)
    for name, shipped in stand_ins.items():
        repo, model = hub.repos[f"lab/{name}"], records.open_packaged(name)
        assert repo.pushes == 1 and repo.files["model.safetensors"] == shipped.path.read_bytes()
        assert set(repo.files) == FILES | ({"expanded.safetensors"} if name == TINY else set())
        card = card_of(hub, f"lab/{name}")
        assert f"All of {name}." in card and f'"hf-hub:lab/{name}"' in card
        for alias in (name, name.partition(".")[0]):
            served = timm.create_model(alias, pretrained=True)
            assert served.pretrained_cfg["hf_hub_id"] == f"lab/{name}"
            assert_same_model(served, model)
        assert_pipeline_agrees(f"lab/{name}", model, class_names(model))


def test_a_lab_serves_a_tag_that_does_not_ship(hub, tmp_path, monkeypatch):
    model = timm.create_model("lipshift_s", embed_dim=12, depths=(1, 1), img_size=8, num_classes=4).eval()
    export_model(model, tmp_path / "export", ODD_NAMES)
    push_model(tmp_path / "export", "lab/lipshift_s.cifar10")
    monkeypatch.setenv("LIPSHIFT_HUB_NAMESPACE", "lab")
    for name in ("lipshift_s.cifar10", "lipshift_s"):
        assert_same_model(timm.create_model(name, pretrained=True), load_model(tmp_path / "export"))
    with pytest.raises(InputError, match="lab/lipshift_b.cifar10"):
        open_model("lipshift_b")


def test_a_shipped_name_without_its_tag_is_the_default(hub, measured, stand_ins):
    push_model("lipshift_t", REPO)
    assert hub.repos[REPO].files["model.safetensors"] == stand_ins[TINY].path.read_bytes()
    assert f"All of {TINY}." in card_of(hub)


def test_one_stale_or_missing_card_stops_all(hub, measured, capsys):
    path = records.cards_folder() / f"{TINY}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights_sha256": "0" * 64}))
    capsys.readouterr()
    fails(capsys, ["push", "--all", "lab"], 1, "weights_sha256 differs")
    path.unlink()
    fails(capsys, ["push", "--all", "lab"], 2, "has no card")
    assert not hub.requests


def test_a_rule_for_abstaining_goes_to_the_hub_and_back(hub, folder, tmp_path):
    images = torch.randint(256, (20, 8, 8, 3), dtype=torch.uint8).numpy()
    np.savez(data := tmp_path / "set.npz", image=images, label=np.arange(20) % 2)
    np.savez(like := tmp_path / "like.npz", image=255 - images)
    assert main(["calibrate", str(folder), str(data), "--like", str(like), "--threshold", "0.5"]) == 0
    push_model(folder, REPO)
    local, remote = Predictor(folder), Predictor(f"hf-hub:{REPO}")
    assert remote.abstention == local.abstention and remote.abstention.novelty
    loaded = timm.create_model(f"hf-hub:{REPO}", pretrained=True)
    assert Predictor(loaded).abstention == local.abstention
    loaded.head.fc.bias.data += 1
    assert Predictor(loaded).abstention is None
    assert remote(images) == local(images)
    assert_pipeline_agrees(REPO, local.model, local.classes)
