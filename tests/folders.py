"""What tests read from a run's folder."""

import json


def metrics(folder):
    """The log without its timings, which are all that may differ between equal runs."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if "second" not in key} for line in lines]


def results(folder):
    return metrics(folder), (folder / "policy.npz").read_bytes()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
