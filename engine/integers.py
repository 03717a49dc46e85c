"""Rounding up and dividing, in whole numbers."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`."""
    return 1 << (least - 1).bit_length()


def divisors(number: int, most: int) -> list[int]:
    """Those up to `most`, in rising order."""
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]
