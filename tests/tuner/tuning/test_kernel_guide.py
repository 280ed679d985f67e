"""docs/guides/tune-my-kernel.md, from top to bottom."""

import json
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch

from gemmtune.kernels.dispatch import dispatcher
from tests.samples import ROOT

GUIDE = (ROOT / "docs" / "guides" / "tune-my-kernel.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_guide_leads_from_a_kernel_to_a_table(run, declarations):
    (kernel, use), (job,) = (re.findall(rf"```{kind}\n(.*?)```", GUIDE, re.S) for kind in ("python", "toml"))
    Path("my_kernel.py").write_text(kernel)
    Path("job.toml").write_text(job)
    _, best, _, _ = (run(command).out for command in re.findall("^gemmtune (.*)", GUIDE, re.M))

    with warnings.catch_warnings(action="error"):  # Such as for a stale row, or a table that matches no call.
        exec(use, names := {})
    del sys.modules["my_kernel"]
    torch.testing.assert_close(names["y"], names["x"] @ names["w"].T, atol=1e-3, rtol=1e-3)
    (launch,) = dispatcher.current.plans.values()
    assert launch.keywords == json.loads(best)["params"]


def test_shapes_reads_the_traffic_of_a_kernel_that_it_is_given(run, declarations):
    Path("my_kernel.py").write_text(re.findall(r"```python\n(.*?)```", GUIDE, re.S)[0])
    Path("traffic.csv").write_text("op,n,k,fields,m,count,misses,captured\nmy_gemm,64,128,,16,25,0,False\n")
    (found,) = json.loads(run("shapes traffic.csv --kernel my_kernel.py:my_gemm --json").out)
    assert (found["op"], found["m"], found["count"]) == ("my_gemm", 16, 25)
