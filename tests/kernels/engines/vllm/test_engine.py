"""Real vLLM engines on the CPU, which find the installed plug-in by its entry point."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.shapes.sources import read
from tests.kernels.engines.vllm.checkpoints import GROUP, Checkpoint, Fp4Checkpoint, LibraryCheckpoint
from tests.samples import entry
from tests.vllm_environment import VERSION

# One group, so that one of pytest-xdist's workers starts the engines.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm")]

OURS, EXPERTS, OWN = "GemmtuneLinearKernel", "GemmtuneMoEMethod", "TorchLinearKernel"
FORCED = {"GEMMTUNE_FORCE": "1"}
COMPILED, TWO_RANKS = {"enforce_eager": False}, {"tensor_parallel_size": 2}
FORK, SPAWNED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}, "gptq experts, two ranks"
GPTQ, AWQ = Checkpoint(), Checkpoint("awq", symmetric=False)
COMPRESSED = Checkpoint("compressed-tensors", symmetric=False)
GPT_OSS, BF16 = Fp4Checkpoint("gpt-oss"), {"dtype": "bfloat16"}  # vLLM runs it in no other.
FP4 = "GemmtuneFp4LinearMethod"
MIXED = LibraryCheckpoint("W4AFP8 pack-quantized", "NVFP4", "MXFP4A16")
MODELOPT = LibraryCheckpoint(*["ModelOpt"] * 3)
HAS_ACT_ORDER = VERSION.startswith("0.26.")


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint | Fp4Checkpoint | LibraryCheckpoint
    kernels: tuple[str, ...] = (OURS,) * 4  # of qkv, o, and the MLP's layers
    variables: dict = field(default_factory=FORCED.copy)
    options: dict = field(default_factory=dict)
    reload: Checkpoint | Fp4Checkpoint | LibraryCheckpoint | None = None


def moe(checkpoint, **fields):
    return Job(replace(checkpoint, experts=True), (OURS, OURS, EXPERTS), **fields)


# In order: the table and the record are read at a process's first call, and graphs go into one cache.
JOBS = {
    "awq": Job(AWQ, variables=FORCED | {"GEMMTUNE_TABLE": "table.json", "GEMMTUNE_RECORD": "awq.csv"}),
    "compressed-tensors": Job(COMPRESSED),
    "compressed-tensors, 8 bits": Job(Checkpoint("compressed-tensors", bits=8)),
    "gptq, 8 bits": Job(Checkpoint(bits=8)),
    "awq experts": moe(AWQ),
    "compressed-tensors experts": moe(COMPRESSED),
    "W4A8 experts": moe(Checkpoint("compressed-tensors", expert_size=256, fp8=True)),
    "gptq experts, two ranks": moe(GPTQ, variables=FORCED | {"GEMMTUNE_RECORD": "ranks.csv"}, options=TWO_RANKS),
    "a group split between ranks": moe(
        replace(AWQ, expert_size=3 * GROUP), variables=FORCED | {"GEMMTUNE_RECORD": "split.csv"}, options=TWO_RANKS
    ),
    "parallel experts": moe(COMPRESSED, options=TWO_RANKS | {"enable_expert_parallel": True}),
    "gpt-oss": Job(GPT_OSS, (EXPERTS,), FORCED | {"GEMMTUNE_RECORD": "oss.csv"}, BF16),
    "gpt-oss, two ranks": Job(GPT_OSS, (EXPERTS,), FORCED | {"GEMMTUNE_RECORD": "oss2.csv"}, BF16 | TWO_RANKS),
    **{f"{form} experts": Job(Fp4Checkpoint(form), (EXPERTS,)) for form in ("mxfp4", "nvfp4", "modelopt")},
    "FP4 and W4A8, two ranks": Job(MIXED, (OURS, OURS, FP4, FP4), options=TWO_RANKS),
    "modelopt, reloaded": Job(MODELOPT, (FP4,) * 4, reload=replace(MODELOPT, seed=1)),
    "reloaded": Job(AWQ, reload=replace(AWQ, seed=1)),
    "not forced": Job(GPTQ, (OWN,) * 4, {}),
    "disabled": Job(GPTQ, (OWN,) * 4, FORCED | {"GEMMTUNE_DISABLE": "1"}, COMPILED),
    "gptq, compiled": Job(GPTQ, options=COMPILED),
    "gptq, compiled again": Job(GPTQ, options=COMPILED),
}
if HAS_ACT_ORDER:
    JOBS["act-order"] = Job(Checkpoint(act_order=True))
    JOBS["act-order, two ranks"] = Job(Checkpoint(act_order=True), (OURS, OWN, OURS, OWN), options=TWO_RANKS)
    JOBS["act-order experts"] = moe(Checkpoint(act_order=True))
    JOBS["uneven groups"] = Job(Checkpoint(act_order=True, uneven=True), (OWN,) * 4)
# Last, since the mode stays on in the process. Later releases have a kernel object for none of these formats.
INVARIANT = FORCED | {"VLLM_BATCH_INVARIANT": "1", "GEMMTUNE_RECORD": "invariant.csv"}
KERNELLESS = ("GemmtuneLinearMethod",) * 4
JOBS["awq, batch-invariant"] = Job(AWQ, KERNELLESS, INVARIANT, reload=replace(AWQ, seed=1))
JOBS["gptq, batch-invariant"] = Job(GPTQ, (OURS,) * 4 if HAS_ACT_ORDER else KERNELLESS, INVARIANT)
if not HAS_ACT_ORDER:
    JOBS["compressed-tensors, batch-invariant"] = Job(COMPRESSED, KERNELLESS, INVARIANT)


@dataclass(frozen=True)
class Served:
    home: Path
    folders: dict
    references: dict
    outcomes: dict

    def __getitem__(self, name):
        assert "error" not in self.outcomes[name], self.outcomes[name]["error"]
        return self.outcomes[name]


@pytest.fixture(scope="module")
def served(vllm_environment):
    home = vllm_environment.home
    checkpoints = dict.fromkeys(each for job in JOBS.values() for each in (job.checkpoint, job.reload) if each)
    folders = {each: home / f"model{index}" for index, each in enumerate(checkpoints)}
    references = {each: each.write(folder) for each, folder in folders.items()}
    key, cpu = Int4Key(256, 256, "fp16", GROUP, True), describe(torch.device("cpu"))
    config = Dispatcher().resolve(Problem(key, 1), cpu)
    (home / "table.json").write_text(table_file.dumps(Table([entry(key, cpu, config, config)])))
    # Forked ranks need not import vLLM again, but forking is safe only until the process has run a model itself.
    forked = [name for name, job in JOBS.items() if "tensor_parallel_size" in job.options and name != SPAWNED]
    jobs = {
        name: {"model": folders[job.checkpoint], "reload": folders.get(job.reload)}
        | {"variables": job.variables | (FORK if name in forked else {}), "options": job.options}
        for name, job in sorted(JOBS.items(), key=lambda item: item[0] not in forked)
    }
    (home / "jobs.json").write_text(json.dumps(jobs, default=str))
    vllm_environment.run(Path(__file__).with_name("serve.py"), home / "jobs.json", OMP_NUM_THREADS=1)
    return Served(home, folders, references, json.loads((home / "outcomes.json").read_text()))


@pytest.mark.parametrize("name", JOBS)
def test_each_layer_holds_the_expected_kernel(served, name):
    ranks = JOBS[name].options.get("tensor_parallel_size", 1)
    assert [tuple(kernels.values()) for kernels in served[name]["kernels"]] == [JOBS[name].kernels] * ranks


@pytest.mark.parametrize("name", JOBS)
def test_log_probabilities_match_transformers(served, name):
    reference = served.references[JOBS[name].reload or JOBS[name].checkpoint]
    for tokens, logprobs in zip(served[name]["tokens"], served[name]["logprobs"], strict=True):
        with torch.no_grad():
            expected = reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
        chosen = expected[range(len(expected)), tokens[1:]][-len(logprobs) :]
        tolerance = 0.1 if JOBS[name].checkpoint == GPT_OSS else 0.03
        torch.testing.assert_close(torch.tensor(logprobs), chosen, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if len(job.kernels) == 4])
def test_an_mlps_activation_is_fused_just_where_our_integer_kernel_has_its_gate_and_up(served, name):
    expected = "Identity" if JOBS[name].kernels[2] == OURS else "SiluAndMul"
    assert {tuple(each) for each in served[name]["activations"]} == {(expected,)}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("awq experts", "experts"),
        ("parallel experts", "parallel experts"),
        ("gpt-oss", "FP4 experts"),
        *([("act-order experts", "act-order experts")] if HAS_ACT_ORDER else []),
    ],
)
def test_experts_that_were_never_raced_do_not_pass_for_those_that_were(served, name, kind):
    assert served[name]["experts"] == [kind]


def test_one_line_counts_the_layers_and_names_the_table(served):
    (line,) = served["awq"]["log"]
    assert line.startswith(f"gemmtune serves 4 of 4 quantised layers, in place of {OWN}. ")
    assert "Shapes: 1 from table.json, 3 untuned." in line


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("not forced", "it has not been measured ahead on cpu; GEMMTUNE_FORCE=1 overrides this"),
        ("disabled", "GEMMTUNE_DISABLE is set"),
        *([("uneven groups", "g_idx makes uneven groups")] if HAS_ACT_ORDER else []),
    ],
)
def test_a_reason_is_logged_once(served, name, reason):
    (line,) = served[name]["log"]
    assert re.match(f"gemmtune leaves 4 layers to vLLM: {reason}", line)


def test_fp4_layers_are_said_to_run_weight_only(served):
    assert "weight-only, even where the checkpoint asks for FP4 activations" in served["modelopt, reloaded"]["log"][1]


def test_vllms_batch_invariance_turns_ours_on(served):
    (line,) = served["awq, batch-invariant"]["log"]
    assert line.startswith("gemmtune serves 4 of 4 quantised layers batch-invariantly, in place of AutoAWQLinearMethod")
    assert {each.key.batch_invariant for each in read(served.home / "invariant.csv")} == {True}


def test_a_compiled_graph_is_reused_only_for_the_same_kernels(served):
    names = ("disabled", "gptq, compiled", "gptq, compiled again")
    assert [served[name]["cached_graphs"] for name in names] == [1, 2, 2]


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("awq", 1),
        ("gptq experts, two ranks", 2),
        ("a group split between ranks", 2),
        ("gpt-oss", 1),
        ("gpt-oss, two ranks", 2),
    ],
)
def test_the_engine_records_exactly_the_keys_that_shapes_lists(served, run, name, tp):
    def keys(source):
        listed = json.loads(run(f"shapes {source} --json").out)
        about_calls = {"m", "count", "tp", "layers", "captured", "misses"}
        return {frozenset((field, each[field]) for field in each.keys() - about_calls) for each in listed}

    assert served[name]
    recorded = keys(served.home / JOBS[name].variables["GEMMTUNE_RECORD"])
    assert len(recorded) == len(JOBS[name].kernels) + JOBS[name].kernels.count(EXPERTS)
    assert recorded == keys(f"{served.folders[JOBS[name].checkpoint]} --tp {tp}")
