"""Names the ways of using one library."""

from collections.abc import Mapping


def variant_name(library: str, options: Mapping[str, bool]) -> str:
    """Return the library's name, with a ``+word`` for each option that is on."""
    return "+".join([library, *(word for word, on in options.items() if on)])
