import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.keys.moe import MoeKey
from gemmtune.kernels.core.keys.registry import DECLARED
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.shapes import document
from gemmtune.tuner.shapes.sources import read

CLEAN = [(1, 4096, 1024, 1), (16, 512, 8192, 1)]


@pytest.mark.parametrize(
    "content",
    [
        "M,N,K\n1,4096,1024\n16,512,8192",
        "\ufeffk ; Note ; m ; n\r\n1024 ; a, b ; 1 ; 4096\r\n;;;\r\n\r\n8192;;16;512,0\r\n",
        "Sizes by M, N, K\n\nM\tN\tK\r1\t4 096\t1024\r16\t512\t8192\r",
        "Sizes of M N and K\nM,N,K,\n1,4096.0,1024,\n# decode\n#####,,,\n#8,64,128,\n16,512,8192,\n",
        'M,N,K,op\n"1", "4,096",1024,"two\nlines"\n16,512,8192,o_proj\n',
        "| M | N | K |\n|---|--:|---|\n| 1 | 4096 | 1024 |\n| 16 | 512 | 8192 |\n",
        "```csv\nM,N,K\n1,4096,1024\n16,512,8192\n```\n",
        "# M   N     K\n  1   4096  1024\n  16  512   8192\n",
        "M (tokens),N,K\n1,4096,1024\n\ufeffK,N,M\n8192,512,16\n",
        "Größen\nM,N,K\n1,4096,1024\n16,512,8192\n".encode("cp1252"),
        "[0]:x,transA,m,n,k,a_type\n0,T,4096,1,1024,f16_r\n0,T,512,16,8192,f16_r\n",
    ],
)
@pytest.mark.filterwarnings("ignore:.*taken as labels")
def test_a_table_reads_the_same_however_it_was_saved(rows, content):
    assert rows(content) == CLEAN


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([64, 4096]), st.sampled_from([128, 8192])), min_size=1),
    st.permutations(range(3)),
    st.sampled_from([",", ", ", ";", "\t", "  "]),
)
def test_repeats_are_counted_in_any_layout(rows, problems, order, delimiter):
    text = "\n".join(delimiter.join(str(row[i]) for i in order) for row in ["MNK", *problems])
    assert rows(text) == [(*each, problems.count(each)) for each in dict.fromkeys(problems)]


def test_without_m_every_m_is_asked_for_and_counts_may_be_fractions(rows):
    assert rows("N;K;Count\n64;128;0,25\n64;128;2\n") == [(None, 64, 128, 2.25)]


def test_key_columns_are_read_and_given_fields_win(source):
    path = source("N,K,dtype,Group Size,zero_points\n64,128,torch.bfloat16,32,YES\n64,256,torch.int8,,\n")
    assert [each.key for each in read(path)] == [Int4Key(64, 128, "bf16", 32, True), Int4Key(64, 256)]
    assert read(path, fields={"group_size": 64, "dtype": None})[0].key == Int4Key(64, 128, "bf16", 64, True)


def test_a_batch_tunes_the_batched_operation(source):
    path = source("B,M,N,K,transpose_b\n16, 1, 64, 96, yes\n1, 1, 64, 96,\n")
    assert [each.key for each in read(path, fields={"group_size": 32})] == [
        BatchedKey(64, 96, batch=16, transpose_b=True),
        Int4Key(64, 96, group_size=32),
    ]
    with pytest.raises(InputError, match="none of its GEMMs has the field 'experts'"):
        read(path, fields={"group_size": 32, "experts": 8})


def test_a_batch_of_another_operation_counts_as_that_many_calls(rows):
    assert rows("op,B,M,N,K\nint4, 16, 1, 64, 128\nint4, 1, 1, 64, 128\n") == [(1, 64, 128, 17)]


def test_any_field_of_a_rows_operation_may_be_a_column(source):
    path = source("op,N,K,experts,bits\ngrouped,64,128,8,16\nint4,64,128,none,\n")
    assert [each.key for each in read(path)] == [GroupedKey(64, 128, bits=16, experts=8), Int4Key(64, 128)]


@pytest.mark.parametrize("table", ["op,N,K\nINT8,64,128\nInt8,64,256", "bits,N,K\n8,64,128\n8.0,64,256"])
def test_an_operation_is_named_in_any_case_or_by_its_bits(source, table):
    assert [each.key.op for each in read(source(table))] == ["int8", "int8"]


def test_the_weights_choose_a_dense_operation(source):
    path = source("N,K,Weights,bits\n64,128,MXFP4,4\n64,128,int8,\n64,128,4 kB,\n")
    assert [each.key.op for each in read(path)] == ["mxfp4", "int8", "int4"]
    with pytest.raises(InputError, match="line 2: weights is nvfp4, but op is int4"):
        read(source("op,N,K,weights\nint4,64,128,nvfp4\n"))


def test_a_fields_words_come_in_any_case(source):
    (found,) = read(source("N,K,weights,activation,activations\n128,128,MXFP4,SwiGLUoai,FP8\n"), op="moe")
    assert found.key == MoeKey(128, 128, weights="mxfp4", activation="swigluoai", activations="fp8")


def test_a_tunable_kernels_own_fields_may_be_columns(source, monkeypatch):
    monkeypatch.setitem(DECLARED, "tabled", {"layout": "NT", "heads": 1})
    (found,) = read(source("N,K,layout,heads\n64,128,TN,8\n"), op="tabled")
    assert (found.key.fields["layout"], found.key.fields["heads"]) == ("TN", 8)


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        ("M,N,K,name\n1,4096,1024,a\n16,512,8192,b\n17,4608,9216,Total", "line 4: skipped as a row of totals"),
        ("M,N,K\n1,4096,1024\nSubtotal:,4096,1024\n16,512,8192", "line 3: skipped as a row of totals"),
        ("op,M,N,K\nqkv,1,4096,1024\ndown,16,512,8192", "line 2 and 1 more: ops such as 'qkv' .* labels"),
        ("transA,M,N,K\nT,1,4096,1024\nT,16,512,8192", "transA is ignored"),
        ("M,N,K,experts\n1,4096,1024,1\n16,512,8192,64", "line 3: experts is ignored.* --op moe"),
        ("M,N,K,weights\n1,4096,1024,int4\n16,512,8192,FP8", "line 3: weights is ignored.* no format fp8"),
    ],
)
def test_what_is_passed_over_is_named(rows, table, warning):
    with pytest.warns(UserWarning, match=warning):
        assert rows(table) == CLEAN


def test_a_last_row_that_may_be_totals_is_kept_with_a_warning(rows):
    with pytest.warns(UserWarning, match="line 4: its sizes are the sums"):
        assert rows("M,N,K\n1,4096,1024\n16,512,8192\n17,4608,9216") == [*CLEAN, (17, 4608, 9216, 1)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("title\nM,N,K\n\n0,64,128", "line 4: M is '0'"),
        ("M,N,K\n1,-64,128", "line 2: N is '-64'"),
        ("M,N,K\n1,64.5,128", "line 2: N is '64.5'"),
        ("M,N,K\n1,64,128\n#N/A,64,128", "line 3: M is '#N/A'"),
        ("M;N;K\n#DIV/0!;64;128\n1;64;128", "line 2: M is '#DIV/0!'"),
        ("N\tK\n####\t128\n64\t128", "line 2: N is '####'"),
        ("M,N,K\n1,64", "line 2: K is empty"),
        ("M,N,K\n1,99999999,128", "line 2: N and K must be"),
        ("M,N,K\n1,64," + "9" * 5000, "line 2: K is '999"),
        ("M,N,K\n1,4.10E+03,128", "line 2: .* rounded"),
        ("M;N;K\n1.000;64;128", "line 2: .* thousands or decimals"),
        ("M,N,K\n1,4,096,128", "line 2: 4 cells"),
        ("M,N,K\n1,64,96", "line 2: K=96 .* use group size 32"),
        ("N,K,count\n64,128,nan", "line 2: count is 'nan'"),
        ("N,K,dtype\n64,128,bf61", "line 2: dtype is 'bf61'"),
        ("N,K,captured\n64,128,maybe", "line 2: captured is 'maybe'"),
        ('N,K,note\n64,128,"open\n64,256,x\n', "line 2: a quotation mark"),
        ("op,N,K\nint3,64,128", "line 2: there is no operation 'int3'"),
        ("op,bits,N,K\nint4,8,64,128", "line 2: bits is 8, but int4 has 4"),
        ("N,K,fields\n64,128,experts=8", "line 2: int4 has no field 'experts'"),
        ("N,K,dtype,fields\n64,128,fp16,dtype=bf16", "line 2: the columns dtype and fields"),
        ("M,N,K,n\n1,64,128,5", "line 1: 2 columns give n"),
        ("token,model_dim,inter_dim\n1,64,128", "MoE tables"),
        ("1,64,128\n", "no header"),
        ("N,K\n64,128\n".encode("utf-16"), "UTF-8"),
        ("M,N,K", "no GEMM"),
        ("\ufeff\n", "is empty"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_table_is_refused_with_its_line_and_cause(rows, content, cause):
    with pytest.raises(InputError, match=f"input.*{cause}"):
        rows(content)


def test_a_bad_option_is_not_blamed_on_the_file(rows):
    with pytest.raises(InputError, match=r"^dtype must be"):
        rows("N,K\n64,128", fields={"dtype": "fp32"})
    with pytest.raises(InputError, match="only a model"):
        rows("N,K\n64,128", tp="2")


def test_a_file_past_a_limit_is_refused(source):
    path = source("N,K\n" + "64,128\n" * document.MAX_LINES)
    with pytest.raises(InputError, match="past the limit"):
        read(path)
    with path.open("wb") as file:
        file.truncate(document.MAX_BYTES + 1)
    with pytest.raises(InputError, match="past the limit"):
        read(path)
