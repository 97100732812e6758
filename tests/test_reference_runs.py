"""Every algorithm still computes what the first release did, within rounding."""

import json

import pytest
from reference_runs import RECORDED, RUNS, measure


@pytest.mark.parametrize("name", RUNS)
def test_a_reference_run_is_unchanged(name, tmp_path):
    expected, found = json.loads(RECORDED.read_text())[name], measure(name, tmp_path)
    assert set(expected["metrics"]) <= set(found["metrics"])
    assert found["frames"] == expected["frames"]
    for key in ("returns", "test_return", "weights"):
        assert found[key] == pytest.approx(expected[key], rel=2e-3, abs=2e-3), key
