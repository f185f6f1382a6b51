"""Prove a model, and publish it with its card on the Hugging Face Hub."""

from argparse import Namespace

from ..errors import InputError
from ..hub import push_model, push_shipped


def run(args: Namespace) -> int:
    if args.all is None and args.repo is not None:
        print(push_model(args.model, args.repo, args.private))
    elif args.all is not None and args.model is None:
        for url in push_shipped(args.all, args.private):
            print(url, flush=True)
    else:
        raise InputError("Give either MODEL and REPO, or --all NAMESPACE")
    return 0
