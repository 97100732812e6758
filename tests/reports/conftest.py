import pytest

from jaxsaerl.reports import drawing


@pytest.fixture
def figures(monkeypatch):
    """Collects figures by name in place of drawing them, which is most of a report's time."""
    collected = {}

    def draw(figure):
        collected[figure.name] = figure
        return b"png", b"pdf"

    monkeypatch.setattr(drawing, "draw", draw)
    return collected
