import pytest


@pytest.fixture
def figures(monkeypatch):
    """Collects figures by name in place of drawing them, which is most of a report's time."""
    collected = {}

    def draw(figure):
        collected[figure.name] = figure
        return b"png", b"pdf"

    monkeypatch.setattr("jaxsaerl.reports.figures.draw", draw)
    return collected
