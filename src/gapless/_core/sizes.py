"""Sizes: rounded, read from text and written as text."""

import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(
    r"\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE
)


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def parse_size(text: str) -> int | None:
    """Read "2GB" (powers of 1000) or "512 MiB" (powers of 1024). Return None for anything else."""
    match = _SIZE.fullmatch(text)
    if match is None:
        return None
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} TiB"
