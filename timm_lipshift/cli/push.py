"""Prove a model, and publish it with its card on the Hugging Face Hub."""

from argparse import ArgumentParser, Namespace

from ..errors import InputError
from ..hub import push_model, push_shipped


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
    parser.add_argument(
        "--private", action="store_true", help="create a private repo, and refuse a public one"
    )


def run(args: Namespace) -> int:
    if args.all is None and args.repo is not None:
        print(push_model(args.model, args.repo, args.private))
    elif args.all is not None and args.model is None:
        for url in push_shipped(args.all, args.private):
            print(url, flush=True)
    else:
        raise InputError("Give either MODEL and REPO, or --all NAMESPACE")
    return 0
