"""Run folders and studies made up without training."""

import csv
import json
from pathlib import Path

ENV = "gymnax:CartPole-v1"


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_run(
    folder,
    tests=(10, 20, 30),
    *,
    algorithm="ncs",
    seed=0,
    finished=True,
    protocol=None,
    correlation=None,
    **settings,
):
    """Step n has 1000n frames and takes 2n seconds. A test of ... is a step without one."""
    meta = "tasks" in settings
    budget = {"iterations": len(tests)} if meta else {"env": ENV, "frames": 3000}
    config = {
        "format_version": 1,
        "kind": "meta" if meta else "evolution",
        "algorithm": algorithm,
        "settings": {**budget, "seed": seed, "test_episodes": 30, **settings},
        "protocol": protocol or {"frames_per_step": 1},
        "versions": {},
    }
    write_json(folder / "config.json", config)
    lines = []
    for step, test in enumerate(tests, 1):
        line = {"step": step, "frames": 1000 * step, "seconds": 2.0 * step, "return_mean": step}
        line |= {} if correlation is None else {"surrogate_correlation": correlation[step - 1]}
        lines.append(line if test is ... else line | {"test_return": test})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if finished:
        totals = {"frames": 1000 * len(tests), "seconds": 2.0 * len(tests)}
        write_json(folder / "summary.json", {"finished": True, **totals, "test_return": tests[-1]})
    return folder


def write_floors(folder, random=(1, 3), constant=((4, 4), (6, 8))):
    actions = [{"action": action, "returns": returns} for action, returns in enumerate(constant)]
    content = {"format_version": 1, "episodes": 2, "random": random, "constant": actions}
    write_json(folder / "floors.json", content)


def write_study(folder, runs, name="demo", **extra):
    """`runs` holds (folder, label, seed) or whole entries."""
    entries = [
        run if isinstance(run, dict) else dict(zip(("folder", "label", "seed"), run, strict=True))
        for run in runs
    ]
    content = {"format_version": 1, "name": name, "title": "A study", "note": "", "scale": None}
    path = folder / f"study-{name}.json"
    write_json(path, content | {"runs": [{"env": ENV} | entry for entry in entries]} | extra)
    return path


def write_meta_test(path, method, returns, **settings):
    content = {"method": method, "alpha": None, "sigma": 0.01, "noise": "specialist", "seed": 0}
    content |= {"returns": list(returns), "intervals": [1.0] * len(returns)}
    if method != "maml":
        selected = [None if value is None else value + 2 for value in returns]
        content |= {"selected_returns": selected, "selected_intervals": content["intervals"]}
    write_json(path, content | {"gradient_steps": 4, "frames": 16000.0} | settings)


def table(result, name):
    with (Path(result["folder"]) / "tables" / f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(result, name, heading):
    return [row[heading] for row in table(result, name)]


def page(result):
    return Path(result["page"]).read_text(encoding="utf-8")
