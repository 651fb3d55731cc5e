import pytest

from pipeline.errors import BuildError
from pipeline.util.units import parse_age, parse_size, size_text


def test_amounts_are_read_as_people_write_them():
    assert [parse_age(text, "") for text in ("30", "12h", " 2 W ", "90s")] == [30 * 86_400, 43_200, 14 * 86_400, 90]
    assert [parse_size(text, "") for text in ("10", "1.5 GB", "2g", "1MiB")] == [10, 1.5e9, 2e9, 1 << 20]


@pytest.mark.parametrize("text", ["", "-1", "1e9", "nan", "1,5GB", "5 parsecs", "9" * 400])
def test_anything_else_is_refused_with_its_place(text):
    with pytest.raises(BuildError, match=r"--max-size is .* no size"):
        parse_size(text, "--max-size")


def test_sizes_are_shown_in_the_largest_unit_that_fits():
    shown = ["999 B", "1.0 kB", "1.0 MB", "90.4 MB", "5000.0 GB"]
    assert list(map(size_text, [999, 1000, 999_960, 90_387_606, 5e12])) == shown
