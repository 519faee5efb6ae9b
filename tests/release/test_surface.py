import asyncio
from pathlib import Path

import pytest

from tests.release import surface


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("surface-*.txt")), ids=lambda file: file.stem)
def test_no_name_argument_flag_setting_field_or_metric_of_a_release_is_missing(file):
    present = surface.python_names() | surface.flags() | surface.fields() | asyncio.run(surface.metrics())
    released = [line.split(" -> ") for line in file.read_text().splitlines() if not line.startswith("#")]
    assert released
    missing = {subject: set(items.split()) - present.get(subject, set()) for subject, items in released}
    assert {subject: items for subject, items in missing.items() if items} == {}
