"""Find out whether a push would be accepted, and say plainly why not."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from .. import __version__
from ..errors import InputError

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write"


def check_push_access(repo: str, private: bool = False) -> str:
    """Raise `InputError` unless the user may push to `repo`, and give its full name.

    A missing repo is created, empty: nothing else shows that a token may create it. The visibility of an
    existing repo is never changed, so `private` refuses a public one.
    """
    check_name_and_token(repo)
    api = client()
    with hub_errors(repo):
        # `False` would override an organisation whose repos are private by default.
        repo = api.create_repo(repo, private=private or None, exist_ok=True).repo_id
        api.auth_check(repo, write=True)  # anyone may "create" a repo that exists
        is_exposed = private and not api.model_info(repo).private
    if is_exposed:
        raise InputError(
            f"{repo} exists and is public, so a push to it would not be private. "
            "Make it private in its settings on the Hub, or choose another repo"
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
