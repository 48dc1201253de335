"""Writes a measured number with as many digits as it deserves."""

#: From this share of a power of ten upward, a number rounds up to that power at three digits.
ROUNDS_UP = 0.9995


def three_digits(value: float) -> str:
    """Write a number with at least three digits, and never in scientific notation."""
    if value >= 100 * ROUNDS_UP:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 * ROUNDS_UP else f"{value:.2f}"
