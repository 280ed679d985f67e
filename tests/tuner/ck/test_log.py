"""Every log here is synthetic."""

import re

import pytest

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.families.ck.instances import BY_ID
from gemmtune.tuner.ck import log
from gemmtune.tuner.ck.listing import identify
from gemmtune.tuner.shapes.document import Document, load
from tests.tuner.ck.standin import ERROR_LINES, LATE_LIST, LIST_OF_2025, output

RUN = output()
LINES = RUN.splitlines(keepends=True)
ERRORS = "".join(f"{line}\n" for line in ERROR_LINES)
TIME = "ms, 1 TFlops, 1 GB/s"


def read(text):
    return log.read(Document("x.log", text))


def test_results_go_by_instance_then_kbatch_and_unsupported_lines_keep_their_places():
    (run,) = read(output(kbatch=0, times={(37, 4): 1.5e-05}))
    assert (run.problem.m, run.problem.key.n, run.problem.key.k) == (16, 8192, 29696)
    assert run.type_strings == [each.type_string for each in BY_ID.values()]
    last = [(each.kbatch, each.time_ms) for each in run.results if each.position == 33]
    assert last == [(1, 1.371), (2, 1.372), (4, 1.5e-05)]


def test_a_verification_error_belongs_to_the_time_after_it():
    (run,) = read(output(kbatch=0, wrong=[(0, 1), (8, 4)]))
    assert [(LATE_LIST[each.position], each.kbatch) for each in run.results if each.is_wrong] == [(0, 1), (8, 4)]


def test_a_run_in_which_nothing_fits_has_no_result_despite_its_best_line():
    (run,) = read(output(kbatch=19))
    assert (run.results, len(run.type_strings)) == ([], 34)


def test_the_rotation_and_the_iterations_are_read():
    rotated, plain = read(RUN + output(rotating=0))
    assert [(each.iterations, each.rotating_bytes) for each in (rotated, plain)] == [(50, 512 << 20), (10, 0)]


@pytest.mark.parametrize(
    "saved",
    [
        RUN.replace("\n", "\r\n").encode("utf-8-sig"),
        RUN.rstrip().encode(),
        "".join(f"2026-01-02T03:04:05Z 0: {line[:-1]} \t\n\n" for line in LINES).encode(),
        f"résumé\n$ ckProfiler gemm_b_scale\n{RUN}an object's name\n".encode("cp1252"),
        RUN.replace("RotatingMem", f"a : {'0.5,' * 5000}\nRotatingMem").encode(),
        RUN.replace("StrideA:-1, StrideB:-1, StrideC:-1", "StrideA:29696, StrideB:29696, StrideC:8192").encode(),
    ],
    ids=["windows", "no last newline", "prefixed", "other output", "tensor dumps", "strides spelled out"],
)
def test_a_log_as_people_save_it_reads_the_same(tmp_path, saved):
    (tmp_path / "x.log").write_bytes(saved)
    assert log.read(load(tmp_path / "x.log")) == read(RUN)


REFUSED = {
    "cut short": ("".join(LINES[:30]), "line 2: .*cut short"),
    "cut, then another run": ("".join(LINES[:30]) + RUN, "line 2: .*cut short"),
    "no start": ("".join(LINES[20:]), "start is lost"),
    "a result missing": ("".join(LINES[:11] + LINES[12:]), "33 readable results in place of 34"),
    "a mangled time": (RUN.replace("1.001 ms", "1,001 ms", 1), "33 readable results"),
    "untimed": (output(timed=False), "not timed"),
    "errors in a later stream": (RUN + ERRORS, "outside any run.*2>&1"),
    "errors after the time": ("".join([*LINES[:-1], ERRORS, LINES[-1]]), "precedes no time"),
    "errors that were lost": (f"{RUN}{log.EXIT_STATUS} 1\n", "status 1"),
    "a crash": (f"{log.EXIT_STATUS} 139\n{RUN}", "line 1: .*status 139"),
    "all wrong": (output(wrong=[(each, 1) for each in LATE_LIST]), "every instance fails"),
    "two processes": ("".join(LINES[:-1]) + output(m=32).splitlines()[-1], "another problem's"),
    "another KBatch": (RUN.replace("KBatch 1\n", "KBatch 2\n", 1), "line 12 is out of order"),
    "padded": (RUN.replace("StrideA:-1", "StrideA:30000"), "not packed"),
    "M of 0": (output(m=0), "M must be"),
    "N too large": (output(n=1 << 30), "N and K must be"),
    "8-bit weights": (RUN.replace("F16_I4_F16", "F16_I8_F16"), "data type 8"),
    "gemm_universal, which prints the same names": (re.sub(r"(?m)^(M:|F16|b1_k_n).*", "", RUN), "another operation"),
    "batched_gemm_b_scale": (RUN.replace(", KBatch:1", ", BatchSize:2, KBatch:1,"), "another operation"),
    "batched_gemm": (f"Perf: 1 {TIME}, DeviceBatchedGemmXdl<1>\nBest Perf: 1 {TIME}\n", "another operation"),
    "grouped_gemm": (f"{RUN}Best Perf: 1 {TIME}, DeviceGroupedGemm_Xdl<1>, KBatch = 2\n", "another operation"),
    "no log": ("m,n,k\n1,2,3\n", "no line gives M, N, K"),
    "UTF-16": (RUN.encode("utf-16").decode(errors="replace"), "UTF-8"),
}


@pytest.mark.parametrize(("text", "cause"), REFUSED.values(), ids=REFUSED)
def test_an_unsound_log_is_refused_with_the_cause(text, cause):
    with pytest.raises(InputError, match=rf"^x\.log.*{cause}"):
        read(text)


def test_a_cut_at_any_line_is_noticed():
    for count in range(len(LINES)):
        with pytest.raises(InputError):
            read("".join(LINES[:count]))


def test_a_scripts_log_that_ends_between_runs_is_reported():
    with pytest.warns(UserWarning, match="1 of the script's 6 runs"):
        assert read(f"{log.ANNOUNCEMENT} 6\n{RUN}{log.EXIT_STATUS} 0\n") == read(RUN)


@pytest.mark.parametrize("listed", [LATE_LIST, LIST_OF_2025])
def test_equal_type_strings_are_told_apart_by_order(listed):
    assert [each.id for each in identify([BY_ID[each].type_string for each in listed])] == list(listed)


def test_an_unknown_or_ambiguous_instance_is_never_guessed():
    names = [BY_ID[16].type_string, BY_ID[36].type_string.replace("Default", "KPadding"), BY_ID[36].type_string]
    with pytest.warns(UserWarning, match="2 are left out"):
        assert identify(names) == [None, None, BY_ID[36]]
