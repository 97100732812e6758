"""The loop and the run folder, with an algorithm that only counts."""

import errno
import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

import jax.numpy as jnp
import numpy as np
import pytest

from jaxsaerl import InputError
from jaxsaerl.base import files
from jaxsaerl.base.errors import RunError
from jaxsaerl.base.files import SavedPolicy
from jaxsaerl.runs import loop
from jaxsaerl.runs.folder import RunFolder

EVERY_STEP = {"checkpoint_seconds": 1e-9}


class Counter:
    """Step n uses 10 frames and adds n to the state. `before` is called with each n."""

    def __init__(self, before=lambda n: None, frames=10):
        self.before, self.frames, self.taken = before, frames, []

    def init(self, key):
        return {"sum": jnp.zeros(()), "steps": jnp.int32(0)}

    def advance(self, states, limits):
        step = int(states[0]["steps"]) + 1
        self.before(step)
        self.taken.append(step)
        state = {"sum": states[0]["sum"] + step, "steps": step}
        return [
            (state, [{"frames": self.frames, "sum": state["sum"], "broken": [np.nan, -np.inf]}])
        ]

    def test(self, state):
        return {"test_return": float(state["sum"])}

    def saved(self, state):
        return SavedPolicy({}, state)

    def close(self):
        pass


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path)


def run(folder, counter=None, **plan):
    with folder.locked():
        (summary,) = loop.run(counter or Counter(), [loop.Run(folder, loop.Plan(**plan))])
    assert summary.pop("folder") == str(folder.path)
    return summary


def logged(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in folder.metrics.open()]


def check_whole(folder, steps):
    assert [(line["step"], line["sum"]) for line in logged(folder)] == [
        (n, n * (n + 1) / 2) for n in range(1, steps + 1)
    ]
    assert folder.read_policy().arrays["sum"] == steps * (steps + 1) / 2


def checkpoints(folder):
    return sorted(folder.checkpoints.glob("*.npz"))


def test_a_run_ends_with_the_step_that_reaches_its_budget(folder):
    summary = run(folder, frames=65, test_every=25)
    check_whole(folder, 7)
    lines = logged(folder)
    assert [line["frames"] for line in lines if "test_return" in line] == [30, 50, 70]
    assert lines[0]["broken"] == [None, None]
    assert summary == json.loads(folder.summary.read_text())
    assert (summary["frames"], summary["test_return"], summary["finished"]) == (70, 28, True)


def test_frames_are_counted_beyond_32_bits(folder):
    assert run(folder, Counter(frames=np.int32(2**31 - 1)), frames=2**32)["frames"] == 3 * 2**31 - 3


def test_a_stop_on_time_leaves_no_trace_in_the_log(folder):
    assert run(folder, frames=50, max_seconds=1e-9)["finished"] is False
    assert run(folder, frames=50)["finished"] is True
    check_whole(folder, 5)
    assert ["test_return" in line for line in logged(folder)] == [False] * 4 + [True]


def test_a_finished_run_takes_no_more_steps(folder):
    summary, again = run(folder, frames=30), Counter()
    assert (run(folder, again, frames=30), again.taken) == (summary, [])


def test_lines_after_the_checkpoint_are_dropped_torn_or_not(folder):
    run(folder, frames=30)
    with folder.metrics.open("a") as log:
        log.write('{"step": 4, "sum": 99}\n{"step": 5, "su')
    (folder.checkpoints / "step-000000000005.npz.partial").write_bytes(b"PK")
    run(folder, frames=60)
    check_whole(folder, 6)
    assert len(list(folder.checkpoints.iterdir())) == 2


def flip_a_bit_of_the_array(data):
    place = data.index(np.float32(15).tobytes())
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda d: d[:-30], flip_a_bit_of_the_array])
def test_a_damaged_newest_checkpoint_falls_back_on_the_one_before(folder, damage, caplog):
    run(folder, frames=50, **EVERY_STEP)
    newest, counter = checkpoints(folder)[-1], Counter()
    newest.write_bytes(damage(newest.read_bytes()))
    run(folder, counter, frames=60)
    check_whole(folder, 6)
    assert counter.taken == [5, 6] and "damaged" in caplog.text


def test_with_no_usable_checkpoint_nothing_is_lost(folder):
    run(folder, frames=50, **EVERY_STEP)
    for path in checkpoints(folder):
        path.write_bytes(b"junk")
    with pytest.raises(InputError, match="no checkpoint is usable"):
        run(folder, frames=60)
    check_whole(folder, 5)


def test_a_run_whose_checkpoints_were_deleted_is_not_trained_over(folder):
    run(folder, frames=50)
    shutil.rmtree(folder.checkpoints)
    with pytest.raises(InputError, match="no checkpoint is usable"):
        run(folder, frames=60)
    check_whole(folder, 5)


def test_a_checkpoint_of_another_state_is_no_damage(folder):
    run(folder, frames=50)
    counter = Counter()
    counter.init = lambda key: {"other": jnp.zeros(())}
    with pytest.raises(InputError, match="differ in 'other'"):
        run(folder, counter, frames=60)
    check_whole(folder, 5)


def test_a_damaged_first_checkpoint_starts_again_and_keeps_the_policy(folder):
    run(folder, frames=50)
    checkpoints(folder)[0].write_bytes(b"junk")
    run(folder, frames=60)
    check_whole(folder, 6)
    assert np.load(folder.path / "policy-before-restart.npz")["sum"] == 15


def test_a_run_that_plays_no_frames_ends(folder):
    with pytest.raises(RunError, match="since step 0"):
        run(folder, Counter(frames=0), frames=10)


def test_a_closed_stderr_costs_nothing(folder, monkeypatch):
    def write(_):
        raise BrokenPipeError

    monkeypatch.setattr(sys.stderr, "write", write)
    run(folder, frames=50)
    check_whole(folder, 5)


def test_a_full_disk_leaves_the_checkpoint_before(folder, monkeypatch):
    def write_a_little(file, *_, **__):
        file.write(b"\x93NUM")
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(step):
        if step == 4:
            monkeypatch.setattr(np.lib.format, "write_array", write_a_little)

    with pytest.raises(OSError, match="No space"):
        run(folder, Counter(fill_the_disk), frames=60, **EVERY_STEP)
    monkeypatch.undo()
    assert sorted(folder.checkpoints.iterdir()) == checkpoints(folder)
    run(folder, counter := Counter(), frames=60)
    check_whole(folder, 6)
    assert counter.taken == [4, 5, 6]


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_drops_the_step_under_way_and_saves_the_last_whole_one(folder, number, ending):
    def interrupt(step):
        if step == 4:
            os.kill(os.getpid(), number)
            time.sleep(0.5)

    handler = signal.getsignal(number)
    with pytest.raises(ending):
        run(folder, Counter(interrupt), frames=60)
    check_whole(folder, 3)
    assert signal.getsignal(number) == handler
    run(folder, counter := Counter(), frames=60)
    assert counter.taken == [4, 5, 6]


def test_an_error_in_a_step_keeps_the_steps_before_it(folder):
    with pytest.raises(ZeroDivisionError):
        run(folder, Counter(lambda step: 1 / (step - 4)), frames=60)
    check_whole(folder, 3)


def test_a_folder_has_one_writer(folder):
    with folder.locked(), pytest.raises(InputError, match="another process is writing"):
        run(RunFolder(folder.path), frames=10)
    assert not folder.holds_run()


@pytest.mark.parametrize("change", [1, 0x80, 0xFF])
def test_a_changed_byte_is_noticed_or_changes_nothing(tmp_path, change):
    path, arrays = tmp_path / "a.npz", {"a": np.arange(3.0), "b": np.arange(2)}
    files.write_arrays(path, {"step": 3}, arrays)
    whole, header = path.read_bytes(), {"format_version": files.FORMAT_VERSION, "step": 3}
    for place, byte in enumerate(whole):
        path.write_bytes(whole[:place] + bytes([byte ^ change]) + whole[place + 1 :])
        with suppress(files.DamagedFileError):
            read = files.read_arrays(path)
            np.testing.assert_equal(read, (header, arrays))


def test_a_pickle_is_never_loaded(tmp_path):
    files.write_arrays(path := tmp_path / "a.npz", {}, {})
    with files.zipfile.ZipFile(path, "a") as archive, archive.open("a.npy", "w") as member:
        np.save(member, np.array([print], object))
    with pytest.raises(files.DamagedFileError, match="allow_pickle"):
        files.read_arrays(path)


def test_a_long_step_or_test_is_not_silent(folder, monkeypatch, caplog):
    def until(words):
        deadline = time.monotonic() + 60
        while words not in caplog.text:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return {"test_return": 0.0}

    monkeypatch.setattr("jaxsaerl.runs.signals._NOTICE_SECONDS", 0.05)
    counter = Counter(lambda step: until(f"still on step {step}"))
    counter.test = lambda state: until("still testing")
    assert run(folder, counter, frames=20)["finished"]


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_a_log_that_an_editor_saved_is_continued_whole(folder, start, caplog):
    run(folder, frames=50)
    folder.metrics.write_bytes(start + folder.metrics.read_bytes().replace(b"\n", b"\r\n").strip())
    run(folder, frames=70)
    check_whole(folder, 7)
    assert not caplog.text


@pytest.mark.parametrize(("kept", "steps"), [(0, [6]), (0.5, [1, 2, 6])])
def test_a_log_that_was_cut_leaves_a_gap_and_the_run_goes_on(folder, kept, steps, caplog):
    run(folder, frames=50)
    text = folder.metrics.read_text()
    folder.metrics.write_text(text[: int(kept * len(text))])
    assert run(folder, frames=60)["test_return"] == 21
    assert [line["step"] for line in logged(folder)] == steps and "has a gap" in caplog.text
