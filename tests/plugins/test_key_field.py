from dataclasses import replace

import pytest
import torch

from gemmtune.db import best_config
from gemmtune.kernels import Config, int4_gemm, load_table
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.dispatch.call import call
from gemmtune.kernels.ops.dense.gemm import DENSE
from gemmtune.reports import export
from gemmtune.tuner import tune
from tests.plugins.tagged import TaggedKey
from tests.samples import assert_product, random_weights

CPU = torch.device("cpu")


@pytest.mark.slow
def test_it_is_tuned_and_dispatched_beside_what_was_stored_without_it(tmp_path, bound):
    db, table = tmp_path / "tuning.db", tmp_path / "table.json"
    options = {"m": [4], "trials": 3, "device": CPU, "db": db, "output": table}
    tune([(64, 256)], **options)
    before = table.read_text()

    registry.register(TaggedKey)
    export(table, db=db)
    assert table.read_text() == before

    tune([(64, 256)], tag="draft", **options)
    entries = {entry.key.tag: entry for entry in table_file.read(table)}
    assert {tag: entry.row(4).config.instance for tag, entry in entries.items()} == {
        tag: best_config(4, 64, 256, db=db, tag=tag).instance for tag in ("", "draft")
    }

    # Both may have found the same winner, so give the new key another.
    plain, other = entries[""].row(4).config, Config("cpu-512x256x512", 1)
    other = replace(other, kbatch=2) if other == plain else other
    tagged = replace(entries["draft"], rows=[replace(row, config=other) for row in entries["draft"].rows])
    table.write_text(table_file.dumps(Table([entries[""], tagged])))
    load_table(table)
    (w, values), x = random_weights(TaggedKey(64, 256), CPU), torch.randn(4, 256).half()
    bound.clear()
    assert_product(int4_gemm(x, w), x, values)
    assert_product(call(DENSE, (x, w.data, None), replace(w.key, tag="draft"))[0], x, values)
    assert bound == [plain, other]
