import pytest

from durabench.records.errors import BadInputError
from durabench.records.sizes import format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("2GiB", 2 << 30),
        ("2 gb", 2 * 10**9),
        ("512M", 512 << 20),
        ("1.5G", 3 << 29),
        (" 4kib ", 4096),
        ("1\N{NO-BREAK SPACE}MB", 10**6),
        ("4096", 4096),
    ],
)
def test_sizes_as_people_type_them(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize(
    "text", ["1,5GiB", "1,024M", "", "GiB", "-1G", "0", "2 gigs", "1e9", "9" * 99]
)
def test_a_doubtful_size_is_refused(text):
    with pytest.raises(BadInputError, match="comma" if "," in text else "size"):
        parse_size(text)


def test_durations_and_printed_sizes():
    assert [parse_duration(text) for text in ("30m", "1.5 H", "90")] == [1800, 5400, 90]
    assert [format_size(n) for n in (2 << 30, 2 * 10**9, 1023 << 20)] == [
        "2 GiB",
        "1.86 GiB",
        "1023 MiB",
    ]
