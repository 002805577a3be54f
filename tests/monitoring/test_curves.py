import json
import math

from perdure.monitoring import curves
from perdure.monitoring.curves import Curves, thinned


def rows(steps, value=float):
    return "".join(json.dumps({"step": step, "loss": value(step)}) + "\n" for step in steps)


def test_a_long_curve_is_bounded_and_keeps_its_ends_its_spikes_and_its_nan(tmp_path, monkeypatch):
    odd = {12_345: 1e9, 23_456: -1.0, 34_567: None}
    (path := tmp_path / "metrics.jsonl").write_text(rows(range(1, 50_001), lambda step: odd.get(step, step)))
    reader = Curves(path)
    whole = reader.read()["loss"]
    for points, most in ((whole, 2000), (thinned(whole, 300), 300)):
        assert most / 10 < len(points) <= most and {1, 50_000, *odd} <= dict(points).keys()
        assert all(value == odd.get(step, step) or (step == 34_567 and math.isnan(value)) for step, value in points)
    assert reader.read(range(100, 700))["loss"] == [(step, step) for step in range(100, 700)]
    monkeypatch.setattr(curves, "_MOST_REREAD", 0)
    assert reader.read(range(20_000))["loss"] == [point for point in whole if point[0] < 20_000]


def test_it_follows_a_file_that_grows_is_cut_back_and_has_damaged_lines(tmp_path):
    reader = Curves(path := tmp_path / "metrics.jsonl")
    assert reader.read() == {}
    for text, expected in [
        (rows(range(12)) + '{"step": 12, "lo', range(12)),
        (rows(range(40)), range(40)),
        (rows(range(7)) + "\0\0\n" + rows(range(7, 60), lambda step: -step), [*range(7), *range(-7, -60, -1)]),
        (rows(range(3)), range(3)),
    ]:
        path.write_text(text)
        assert [value for _, value in reader.read()["loss"]] == list(expected)


def test_names_are_bounded(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {n}, "loss {n}": 1}}\n' for n in range(500)))
    assert len(Curves(path).read()) == 100
