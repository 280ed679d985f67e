import pytest

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.tuner.shapes.sources import CountedShape, read

TUNED = """Validator,PT_VERSION,2.11.0
GemmTunableOp_BFloat16_TN,tn_4096_8_1024_ld_1024_1024_4096,Gemm_Rocblas_-62,inf
GemmAndBiasTunableOp_Half_NN,nn_512_3_256,Default,0.1
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_64_5_128_ld_128_128_64_rw_0_bias_None
"""
BENCH = "hipblaslt-bench --api_method c -m {} -n {}  -k {} --any_stride --solution_index -7 --a_type {}_r\n"
LOG = "{'rank': 0}\nm,n,k\n[0] " + "".join(
    BENCH.format(*call) for call in [(4096, 8, 1024, "bf16"), (512, 3, 256, "f16"), (64, 5, 128, "f8")]
)


@pytest.mark.parametrize("text", [TUNED, TUNED.partition("\n")[2], TUNED.replace(",", ";"), LOG])
def test_the_first_size_of_a_blas_call_is_n_and_repeats_are_weights(source, text):
    found = [(each.m, each.key.n, each.key.k, each.key.dtype, each.count) for each in read(source(text * 2))]
    assert found == [(8, 4096, 1024, "bf16", 2), (3, 512, 256, "fp16", 2), (5, 64, 128, "fp16", 2)]


@pytest.mark.parametrize(
    "text",
    [
        "GemmStridedBatchedTunableOp_Half_TN,tn_64_2_128_B_12_ld_128_128_64",
        "hipblaslt-bench -m 64 -n 2 -k 128 --batch_count 12 --transA T --transB N",
        "transA,transB,batch_count,m,n,k,a_type\nT,N,12,64,2,128,f16_r",
    ],
)
def test_a_batch_tunes_the_batched_operation(source, text):
    assert read(source(text)) == [CountedShape(BatchedKey(64, 128, batch=12, transpose_b=True), 2)]


def test_calls_that_int4_cannot_run_are_skipped_with_a_warning(rows):
    with pytest.warns(UserWarning, match="line 1 and 1 more: skipped, because K=77"):
        assert rows("".join(BENCH.format(64, 1, k, "f16") for k in (77, 128, 78))) == [(1, 64, 128, 1)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TUNED + "GemmTunableOp_Half_TN,tn_64_2", "line 5: expected an operator and its sizes"),
        (TUNED + "GemmTunableOp_Half_TN,tn_64_0_128", "line 5: M is '0'"),
        ("Validator,PT_VERSION,2.11.0\n", "no GEMM"),
        (LOG + "hipblaslt-bench -m 64 -n 2", "line 6: .* no -k"),
        (BENCH.format(-64, 1, 128, "f16"), "line 1: N is '-64'"),
        (BENCH.format(64, 1, 77, "f16"), "line 1: K=77"),
        ("hipblaslt-bench -m 6" + BENCH.format(64, 1, 128, "f16"), "line 1: several GEMMs"),
    ],
)
def test_a_bad_log_is_refused_with_its_line_and_cause(rows, text, cause):
    with pytest.raises(InputError, match=cause):
        rows(text)
