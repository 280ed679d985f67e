import json

import pytest

from gemmtune.db import measurements
from gemmtune.kernels.families.cpu.instances import CpuInstance
from gemmtune.tuner.shapes.presets import parse_ms

TUNE = "tune --shape 128x512 --m 1,16 --trials 2 --device cpu"


def test_the_whole_path_works(run, tmp_path, device):
    closing = run(f"tune --shape 192x512 --m 1,16-24 --trials 3 --dtype bf16 --device {device} -o table.json").out
    best = json.loads(run("best 17 192 512 --json").out)
    assert best["time_us"] > 0
    assert all(word in closing for word in (best["instance"], "KBatch", "TFLOP/s", "GB/s", "gain"))
    assert "not tuned" in run("best 5000 192 512").out
    assert run("export").out == (tmp_path / "table.json").read_text()
    assert "rows pass" in run(f"verify table.json --device {device}").out

    report = json.loads(
        run(f"bench --shape 192x512 --m 17 --dtype bf16 --table table.json --device {device} --json").out
    )
    (cell,) = report["cells"]
    assert (cell["instance"], cell["kbatch"]) == (best["instance"], best["kbatch"])
    speeds = {each["peer"]: each["geomean"] for each in report["summary"]}
    assert speeds["floor"] == pytest.approx(cell["time_us"]["floor"] / cell["time_us"]["gemmtune"])

    only_cpu = "--device cpu" * (device.type == "cpu")
    run(f"pin 192x512 --m 1-8 --instance {best['instance']} --kbatch {best['kbatch']} {only_cpu}")
    pinned = json.loads(run("best 5 192 512 --json").out)
    assert (pinned["instance"], pinned["kbatch"]) == (best["instance"], best["kbatch"])
    assert best["instance"] in run("rules").out


def test_a_second_run_adds_to_the_table(run, in_process, tmp_path):
    run(f"{TUNE} -o table.json")
    run(f"{TUNE} --group-size 32 --zero-points --sampler random -o table.json")
    assert len(json.loads((tmp_path / "table.json").read_text())["entries"]) == 2
    assert "several answers" in run("best 1 128 512", 2).err
    assert "us at M=" in run("best 1 128 512 --symmetric").out


def test_exhaustive_measures_every_candidate(run, in_process):
    run("tune --shape 64x256 --m 1 --exhaustive --device cpu")
    assert (measurements().stage == "screen").sum() == 9


def test_an_untuned_shape_exits_with_1(run, in_process):
    run(TUNE)
    assert "nothing tuned for 64x512" in run("best 1 64 512", 1).err


def test_verify_reports_regret(run, in_process):
    run(f"{TUNE} -o table.json")
    assert "At 2 values of M the loss is" in run("verify table.json --regret --points 2 --device cpu").out


def test_verify_fails_on_an_unreachable_row(run, in_process, tmp_path):
    run(f"{TUNE} -o table.json")
    path = tmp_path / "table.json"
    path.write_text(path.read_text().replace('"instance": "cpu-', '"instance": "gone-', 1))
    assert "unreachable: there is no int4 instance" in run("verify table.json --device cpu", 1).out
    path.write_text(path.read_text().replace('"arch": "cpu"', '"arch": "sm_90"'))
    assert "nothing can be verified here" in run("verify table.json --device cpu", 2).err


def test_verify_fails_on_a_wrong_result(run, in_process, monkeypatch):
    run(f"{TUNE} -o table.json")
    monkeypatch.setattr(CpuInstance, "_run", lambda self, kbatch, x, weights, out, *addends: out.zero_())
    assert "wrong result at M=1" in run("verify table.json --device cpu", 1).out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune", "name a preset or a shape"),
        ("tune --preset qwen", "no preset 'qwen'"),
        ("tune --shape 8192", "a shape is NxK"),
        ("tune --shape 0x128", "N and K must be from 1"),
        ("tune --shape 64x7392", "use group size 32"),
        (f"{TUNE} --m 0", "M must be"),
        (f"{TUNE} --m 1.5", "'1.5' is neither"),
        (f"{TUNE} --m 64-32", "runs backwards"),
        (f"{TUNE} --dtype fp8", "fp16 or bf16"),
        (f"{TUNE} --op int3", "no operation 'int3'"),
        (f"{TUNE} --sampler grid", "no sampler 'grid'"),
        (f"{TUNE} --trials 0", "at least 1"),
        (f"{TUNE} --time-budget nan", "more than 0 seconds"),
        (f"{TUNE} --family hopper", "has no family 'hopper'"),
        (f"{TUNE} --device cuda:99", "no device cuda:99"),
        (f"{TUNE} -o missing/table.json", "does not exist"),
        (f"{TUNE} -o gemmtune.db", "would overwrite the database"),
        (f"{TUNE} --db missing/t.db", "cannot use the database"),
        (f"{TUNE} --trials many", "Invalid value for '--trials'"),
        (f"{TUNE} --op int8 --zero-points", "quantise them symmetrically"),
        (f"{TUNE} --op batched --group-size 32", "batched has no field 'group_size'"),
        (f"{TUNE} --op grouped --field experts=5000", "from 1 to 1024 experts"),
        ("tune --op grouped --shape 64x128+", "groups are NxK joined by +"),
        ("tune --op int4x4 --shape 64x129", "an even K"),
        ("run 1 64 128 --instance hopper-8x64x128-w1x1-s4 --device cpu", "the hopper family does not run on cpu"),
        ("verify shipped --device cpu", "shipped has no entry for cpu"),
        ("run 1 64 128 --kbatch 9 --device cpu", "KBatch must be from 1 to 4"),
        ("run 1 64 128 --op grouped --field groups=64x256", "the largest of the groups', 64 and 256"),
        ("run 0 64 128", "Invalid value for 'M'"),
        ("best 1 64", "Missing argument"),
        ("best 1 64 128", "no database gemmtune.db"),
        ("export -o table.json", "no database gemmtune.db"),
        ("export --format xml", "no format 'xml'"),
        ("verify table.json", "No such file"),
        ("bench --table table.json", "No such file"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_file(run, in_process, tmp_path, line, cause):
    printed = run(line, 2)
    assert cause in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert list(tmp_path.iterdir()) == []


def test_an_m_range_stands_for_its_ends_and_the_rungs_between():
    assert parse_ms("16, 1,30-70") == [1, 16, 30, 32, 48, 64, 70]


def test_a_missing_file_is_named_plainly(run):
    assert run("verify absent.json", 2).err.endswith(" absent.json: No such file or directory\n")
