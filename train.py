"""`accelerate launch train.py ...` runs `lipshift train ...`."""

import sys

from lipshift_cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
