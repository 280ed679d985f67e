import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from gemmtune.kernels import load_table
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.dispatch import traffic
from gemmtune.tuner.shapes import sources
from tests.kernels.ops.tunable.kernels import declare, mark, marked, serve

pytestmark = pytest.mark.usefixtures("declarations")
ROWS = {1: {"BLOCK": 2, "kbatch": 4}, 5: {"BLOCK": 4, "kbatch": 1}}


@pytest.fixture
def compiled():
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return lambda function, **options: (torch.compile(function, backend=counter, **options), counter)


def test_each_m_gets_its_row_from_a_table_that_was_loaded_first(tmp_path):
    serve(tmp_path, ROWS)
    kernel = declare()
    assert [mark(kernel, m) for m in (1, 4, 5, 100_000, 4)] == [24, 24, 41, 41, 24]
    load_table(None)
    assert mark(kernel, 4) == 11


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"default": {"BLOCK": 4, "kbatch": 4}}, [44, 44]),
        ({"default": lambda m, n, k: {"BLOCK": 2 if m <= 16 else 4, "kbatch": 1}}, [21, 41]),
        ({"valid": lambda config, n, k: config["BLOCK"] > 1}, [21, 21]),
        ({"default": {"BLOCK": 1, "kbatch": 4}, "valid": lambda config, n, k: config["BLOCK"] > 1}, [21, 21]),
    ],
)
def test_without_a_table_the_default_serves_or_else_the_first_valid_config(changes, expected):
    kernel = declare(**changes)
    assert [mark(kernel, m) for m in (16, 17)] == expected


def test_a_caller_may_pass_further_arguments_and_name_parameters(tmp_path):
    kernel = declare(sizes=lambda x, w, offset=0: [x.shape[0], *w.shape])
    serve(tmp_path, ROWS)
    assert [mark(kernel, 1, 100), mark(kernel, 1, offset=200), mark(kernel, 1, BLOCK=7)] == [124, 224, 74]
    assert kernel(x=torch.zeros(1, 16), w=torch.zeros(8, 16))[0, 0] == 24


def test_further_fields_tell_keys_apart(tmp_path):
    kernel = declare(fields={"dtype": torch.float32, "causal": False}, sizes=lambda x, w: (len(x), *w.shape, x.dtype))
    serve(tmp_path, ROWS, dtype="bf16", causal=False)
    assert [mark(kernel, 1, dtype=each) for each in (torch.bfloat16, torch.float32)] == [24, 11]


@pytest.mark.parametrize("params", [{"BLOCK": 3, "kbatch": 1}, {"BLOCK": 2, "kbatch": 2}, {"BLOCK": 2, "offset": 5}])
def test_a_row_outside_the_space_never_reaches_the_function(tmp_path, params):
    kernel = declare()
    serve(tmp_path, {1: params})
    with pytest.warns(UserWarning, match="cannot use"):
        assert mark(kernel, 1) == 11


def test_a_row_from_another_source_serves_with_a_warning(tmp_path):
    kernel = declare()
    serve(tmp_path, ROWS, source="0123456789ab")
    with pytest.warns(UserWarning, match="another kernel source"):
        assert mark(kernel, 1) == 24


def test_a_second_kernel_of_one_name_never_runs_in_place_of_the_first():
    first, second = declare(), declare(lambda x, w, **params: x @ w.T, name="marked")
    assert mark(second, 1) == 0
    with pytest.raises(InputError, match="also called marked"):
        mark(first, 1)


def test_recorded_calls_can_be_tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_RECORD", path := str(tmp_path / "traffic.csv"))
    kernel = declare(fields={"layout": "nt"})
    assert mark(kernel, 3, offset=1) == 12
    traffic.recorder(path).flush()
    (shape,) = sources.read(path, op="marked")
    assert (str(shape.key), shape.m) == ("marked 8x16 layout=nt", 3)


def test_one_compiled_graph_follows_the_table_at_every_m(tmp_path, compiled):
    kernel = declare()
    graph, counter = compiled(lambda x, w: kernel(x, w, offset=0.5) * 2, fullgraph=True, dynamic=True)
    serve(tmp_path, ROWS)
    assert [mark(graph, m) for m in (2, 4, 5, 77)] == [49, 49, 83, 83]
    load_table(None)
    assert mark(graph, 77) == 23
    assert counter.frame_count == 1


def test_compiled_calls_take_integers_and_dtypes_and_return_several_results(compiled):
    def pair(x, w, count, dtype, bias, *, BLOCK, kbatch):
        return (x @ w.T + count).to(dtype), x.sum(1)

    kernel = declare(pair)
    graph, _ = compiled(lambda x, w: kernel(x, w, len(x), torch.half, None), fullgraph=True, dynamic=True)
    product, sums = graph(torch.zeros(3, 16), torch.zeros(8, 16))
    assert (product.dtype, product[0, 0], sums.shape) == (torch.half, 3, (3,))


def test_a_compiled_call_takes_infinity(compiled):
    kernel = declare()
    assert mark(compiled(lambda x, w: kernel(x, w, offset=-torch.inf), fullgraph=True)[0], 3) == -torch.inf


def test_a_kernel_that_needs_real_memory_is_traced_by_its_reference(compiled):
    def extension(x, w, *, BLOCK, kbatch):
        return torch.from_numpy(x.numpy() @ w.numpy().T) + BLOCK

    assert mark(compiled(declare(extension), fullgraph=True)[0], 3) == 1
    torch._dynamo.reset()
    with pytest.raises(InputError, match="reference must return the kernel's dtype"):
        mark(compiled(declare(extension, reference=lambda x, w: (x @ w.T).double()), fullgraph=True)[0], 3)


def test_an_argument_that_no_graph_can_hold_takes_the_call_out_of_it(compiled):
    kernel = declare(lambda x, w, options, **params: marked(x, w, options["offset"], **params), name="marked")
    assert mark(compiled(lambda x, w: kernel(x, w, {"offset": 100}))[0], 3) == 111
