"""Read the values of flags."""

import math
import re
from argparse import ArgumentTypeError
from contextlib import suppress
from decimal import Decimal


def radius(text: str) -> float:
    top, slash, bottom = text.partition("/")
    try:
        value = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ArithmeticError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(
            f"{text!r} is not a radius: give a number, zero or more, such as 36/255 or 0.5"
        )
    return value


def radii(text: str) -> list[float]:
    return [radius(part) for part in text.split(",")]


def share(text: str) -> float:
    with suppress(ArithmeticError):
        value = Decimal(text[:-1]) / 100 if text.endswith("%") else Decimal(text)
        if 0 < value < 1:
            return float(value)
    raise ArgumentTypeError(f"{text!r} is not a share below 100%: write it as 99% or 0.99")


def size(text: str) -> list[int] | str:
    if text.lower() == "any":
        return "any"
    if not re.fullmatch(r"\d+([x×]\d+){1,2}", text.lower()):
        raise ArgumentTypeError(f"{text!r} is not a size: give HEIGHTxWIDTH, HEIGHTxWIDTHxCHANNELS, or any")
    return [int(number) for number in re.findall(r"\d+", text)]


def timesteps(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]
