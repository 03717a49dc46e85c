"""Rounding up, in whole numbers."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`."""
    return 1 << (least - 1).bit_length()
