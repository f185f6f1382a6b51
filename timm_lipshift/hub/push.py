"""Publish a model on the Hugging Face Hub: write its files, prove them afresh, check access, and commit."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors.torch import load_file

from .. import __version__
from ..audit.rules import stored_rules
from ..audit.seen import SEEN_FILE
from ..errors import CheckFailedError, InputError
from ..models import CertifiedModel, class_names, open_model, timm_name, weights_digest
from ..models.shipped import SHIPPED
from .card import render_card
from .export import WEIGHTS_FILE, export_model, read_config, store_rules, write_config
from .records import CardRecord, describe, open_packaged, read_record, shipped_name, with_run

EXPANDED_FILE = "expanded.safetensors"
# Left over from an earlier push, these would hold other weights than the card describes.
_OTHER_WEIGHTS = ("pytorch_model.bin", EXPANDED_FILE)


def push_model(source: str | Path, repo: str, private: bool = False, public: bool = False) -> str:
    """Upload weights, config and card in one commit, and give the repo's URL.

    `source` is a timm name, `hf-hub:REPO`, an exported folder or a run's folder. It is only read. Nothing is
    sent until the files to be uploaded have been loaded afresh and proven. Pickled weights go up as
    safetensors. A new repo is private unless `public`; see `check_push_access`.
    """
    check_name_and_token(repo)
    with TemporaryDirectory() as folder:
        record = stage(source, Path(folder))
        return _commit(Path(folder), record, check_push_access(repo, private, public))


def push_shipped(namespace: str, private: bool = False, public: bool = False) -> Iterator[str]:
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
        repos = {name: check_push_access(repo, private, public) for name, repo in repos.items()}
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


# Write the files of a Hub repo, then load them as a stranger would and prove them.


def stage(source: str | Path, folder: Path) -> CardRecord:
    """Fill `folder` with a model's weights and config, and give what its card may state."""
    shipped = shipped_name(source)
    model = open_packaged(shipped) if shipped else open_model(source)
    export_model(model, folder, class_names(model))
    (folder / SEEN_FILE).unlink(missing_ok=True)  # it would tell anyone whether an image was trained on
    if shipped:
        _use_packaged_file(SHIPPED[shipped].path, folder)
    else:
        store_rules(folder, stored_rules(timm_name(source), model))

    fresh = open_model(folder)
    found = describe(fresh, shipped or read_config(folder)["architecture"], folder / WEIGHTS_FILE)
    _require_same(found, model, source)
    if shipped:
        return read_record(shipped, found).replace(lipschitz=found.lipschitz)
    kind, _, place = timm_name(source).partition(":")
    return with_run(found, Path(place).resolve()) if kind == "local-dir" else found


def _use_packaged_file(packaged: Path, folder: Path) -> None:
    weights = folder / WEIGHTS_FILE
    if _layout(packaged) != _layout(weights):
        # transformers runs no checkpoint filter. It would fill a compact file's gaps with random weights,
        # and compute in half precision from a half-precision one.
        weights.rename(folder / EXPANDED_FILE)
        write_config(folder, {**read_config(folder), "transformers_weights": EXPANDED_FILE})
    weights.unlink(missing_ok=True)
    shutil.copyfile(packaged, weights)


def _layout(file: Path) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in load_file(file).items()}


def _require_same(found: CardRecord, model: CertifiedModel, source: str | Path) -> None:
    same = {
        "weights": found.weights_sha256 == weights_digest(model),
        "class names": found.classes == class_names(model),
        "input sizes": found.input_size == (model.in_chans, *model.img_size),
        "value ranges": found.value_range == model.value_range,
    }
    if differing := [what for what, agrees in same.items() if not agrees]:
        raise CheckFailedError(
            f"Nothing was pushed: {source} and its export load with different {' and '.join(differing)}"
        )


# Find out whether a push would be accepted, and say plainly why not.

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write"


def check_push_access(repo: str, private: bool = False, public: bool = False) -> str:
    """Raise `InputError` unless the user may push to `repo`, and give its full name.

    A missing repo is created, empty: nothing else shows that a token may create it. It is private unless
    `public`. An existing repo's visibility is never changed, so each of the two refuses the other kind.
    """
    if private and public:
        raise InputError("A repo cannot be both private and public")
    check_name_and_token(repo)
    api = client()
    with hub_errors(repo):
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        api.auth_check(repo, write=True)  # anyone may "create" a repo that exists
        differs = (private or public) and bool(api.model_info(repo).private) != private
    if differs:
        wanted, found = ("private", "public") if private else ("public", "private")
        raise InputError(
            f"{repo} exists and is {found}, so a push to it would not be {wanted}. "
            f"Make it {wanted} in its settings on the Hub, or choose another repo"
        )
    return repo


def check_name_and_token(repo: str) -> None:
    """Make the checks that leave nothing behind on the Hub."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"{repo!r} is not a Hub repo, such as my-name/my-model. {error}") from None
    with hub_errors(repo):
        token = get_token()
    if not token:
        raise InputError(f"Cannot push to {repo}: there is no Hugging Face token. {_LOG_IN}")


def client() -> HfApi:
    return HfApi(library_name="timm-lipshift", library_version=__version__)


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Turn whatever the client raises into one line."""
    try:
        yield
    except Exception as error:  # the client, its HTTP library and Xet each raise their own kinds
        raise InputError(f"Cannot push to {repo}: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None and not hasattr(cause, "response"):  # a failed upload comes wrapped
        cause = cause.__cause__
    status = getattr(getattr(cause, "response", None), "status_code", 0)
    if status == 401:
        return f"the Hub refused the token. {_LOG_IN}"
    if status == 403:
        said = getattr(cause, "server_message", None) or "forbidden"
        return f"the token may not write there ({' '.join(said.split())}). {_LOG_IN}"
    if status == 404:
        return "the Hub has no such repo or namespace"
    if status >= 500:
        return f"the Hub answered with server error {status}. Try again later"
    return " ".join(str(error).split()) or type(error).__name__
