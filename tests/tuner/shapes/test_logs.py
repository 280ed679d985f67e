import pytest

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.formats.int4.format import Int4Key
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
        "[0]:transA,transB,batch_count,m,n,k,a_type\n    T,N,12,64,2,128,f16_r",
        "hipblaslt-bench \\\n -m 64 -n 2 -k 128 \\ \r\n --batch_count 12 \\\n --transA T --transB N \\",
        "- { function: matmul, M: 64, N: 2, K: 128, transA: T, transB: N, batch_count: 12 }",
        "[aiter] shape is B:12, M:2, N:64, K:128, not found tuned config",
    ],
)
def test_a_batch_tunes_the_batched_operation(source, text):
    assert read(source(text)) == [CountedShape(BatchedKey(64, 128, batch=12, transpose_b=True), 2)]


PROFILE = "- { function: matmul, M: 4096, N: 8, K: 1024, transA: T, transB: N, b_type: bf16_r, call_count: 320 }\n"
MISS = "(rank {}) [aiter] shape is M:8, N:4096, K:1024 dtype='torch.bfloat16' otype='torch.half', not found\n"
RESULT = """Is supported 1 / Total solutions: 1
[{}]:transA,transB,m,n,k,a_type,b_type,us
    T,N,4096,8,1024,f8_r,bf16_r,20.1
    --Solution index: 1234
with 206.1 GB memory, max. SCLK 2100 MHz
"""


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (PROFILE, 320),
        (f"starting\n# {PROFILE}{PROFILE}done", 320),
        (MISS.format(0) + MISS.format(1).replace(" ", "\u00a0"), 2),
        (MISS.format(0) + PROFILE + BENCH.format(4096, 8, 1024, "bf16"), 322),
        (RESULT.format(0) + RESULT.format(1), 2),
        ("m,n,k,dtype,hipblaslt-Gflops\n4096,8,1024,bf16,9.5", 1),
    ],
)
def test_profiles_misses_and_results_are_read_among_other_output(source, text, count):
    assert read(source(text)) == [CountedShape(Int4Key(4096, 1024, "bf16"), 8, count)]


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
        ("\nhipblaslt-bench -m 64 \\\n -n 2 -k 128 --transA X", "line 2: transA is 'X'"),
        (BENCH.format(64, 1, 128, "bf61"), "line 1: dtype is 'bf61_r'"),
        (PROFILE + PROFILE[:40], "line 2: the profile's entry is not whole"),
        (PROFILE.replace("320", "many"), "line 1: the call count is 'many'"),
        (MISS[:42], "line 1: aiter's message has no K"),
        (RESULT.format(0) + "    T,N,4096,8", "line 6: K is empty"),
    ],
)
def test_a_bad_log_is_refused_with_its_line_and_cause(rows, text, cause):
    with pytest.raises(InputError, match=cause):
        rows(text)
