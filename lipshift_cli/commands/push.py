"""Prove a model, and publish it with its card on the Hugging Face Hub."""

from argparse import ArgumentParser, Namespace

from ..flags import add_visibility


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help="a run's folder, an export, a timm name or hf-hub:REPO"
    )
    parser.add_argument(
        "repo", metavar="REPO", nargs="?", help="such as my-name/my-model; created if missing"
    )
    parser.add_argument(
        "--all", metavar="NAMESPACE", help="push every shipped checkpoint, each to NAMESPACE/<name>.<tag>"
    )
    add_visibility(parser)


def run(args: Namespace) -> int:
    from timm_lipshift.errors import InputError
    from timm_lipshift.hub import push_model, push_shipped

    if args.all is None and args.repo is not None:
        print(push_model(args.model, args.repo, args.private, args.public))
    elif args.all is not None and args.model is None:
        for url in push_shipped(args.all, args.private, args.public):
            print(url, flush=True)
    else:
        raise InputError("Give either MODEL and REPO, or --all NAMESPACE")
    return 0
