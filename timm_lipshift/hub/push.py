"""Publish a model on the Hugging Face Hub."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import InputError
from ..models.shipped import SHIPPED
from .access import check_name_and_token, check_push_access, client, hub_errors
from .card import render_card
from .record import CardRecord
from .staging import EXPANDED_FILE, stage

# Left over from an earlier push, these would hold other weights than the card describes.
_OTHER_WEIGHTS = ("pytorch_model.bin", EXPANDED_FILE)


def push_model(source: str | Path, repo: str, private: bool = False) -> str:
    """Upload weights, config and card in one commit, and give the repo's URL.

    `source` is a timm name, `hf-hub:REPO`, an exported folder or a run's folder. It is only read. Nothing is
    sent until the files to be uploaded have been loaded afresh and proven. Pickled weights go up as
    safetensors.
    """
    check_name_and_token(repo)
    with TemporaryDirectory() as folder:
        record = stage(source, Path(folder))
        return _commit(Path(folder), record, check_push_access(repo, private))


def push_shipped(namespace: str, private: bool = False) -> Iterator[str]:
    """Push each packaged checkpoint to `NAMESPACE/<name>.<tag>`, and yield each URL once it is up.

    All are proven, and all repos checked, before the first upload.
    """
    if not namespace or "/" in namespace:
        raise InputError(f"{namespace!r} is not a namespace: give a user or an organisation, with no slash")
    repos = {name: f"{namespace}/{name}" for name in SHIPPED}
    for repo in repos.values():
        check_name_and_token(repo)
    with TemporaryDirectory() as folder:
        records = {name: stage(name, Path(folder, name)) for name in repos}
        repos = {name: check_push_access(repo, private) for name, repo in repos.items()}
        for name, repo in repos.items():
            yield _commit(Path(folder, name), records[name], repo)


def _commit(folder: Path, record: CardRecord, repo: str) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    (folder / "README.md").write_bytes(render_card(record, repo).encode())
    files = {path.name: path for path in sorted(folder.iterdir())}
    api = client()
    with hub_errors(repo):
        present = {file.rfilename for file in api.model_info(repo).siblings or ()}
        stale = [name for name in _OTHER_WEIGHTS if name in present and name not in files]
        api.create_commit(
            repo,
            [
                *(CommitOperationAdd(name, path) for name, path in files.items()),
                *(CommitOperationDelete(name) for name in stale),
            ],
            commit_message=f"Upload {record.name}",
            commit_description=f"Weights as loaded: SHA-256 {record.weights_sha256}",
        )
    return f"{api.endpoint}/{repo}"
