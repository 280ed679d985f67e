import queue

from gemmtune.tuner.tuning import progress


def test_a_log_shows_how_far_a_long_key_has_come(monkeypatch):
    lines, shown = queue.SimpleQueue(), progress.Progress(4)
    monkeypatch.setattr(progress, "log_line", lines.put)
    monkeypatch.setattr(progress, "MAX_SILENCE_S", 0.01)
    shown.advance(1, "64x128")
    with shown.showing():
        assert lines.get(timeout=120) == "25% done, at 64x128"
