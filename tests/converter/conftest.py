"""Fixtures of the converter's tests."""

import pytest

from tests.support.conversions import little_bundled_text, write_calibration_text


@pytest.fixture
def calibration_text(tmp_path_factory):
    with little_bundled_text():
        yield write_calibration_text(tmp_path_factory.mktemp("text"))
