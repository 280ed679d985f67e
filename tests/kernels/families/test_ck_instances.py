import collections

import pytest

from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.families.ck.instances import BY_ID, BY_NAME, kbatches


@pytest.mark.parametrize(
    ("k", "by_k_tile"),
    [
        (8192, {64: [1, 2, 4, 8, 16, 32], 128: [1, 2, 4, 8, 16], 256: [1, 2, 4, 8]}),
        (29696, {64: [1, 2, 4, 8, 29, 58], 128: [1, 2, 4, 8, 29, 58], 256: [1, 2, 4, 29]}),
        (29568, {64: [1, 3, 7, 11, 21, 33], 128: [1, 3, 7, 11, 21, 33], 256: []}),
    ],
)
def test_the_legal_kbatches_depend_on_the_k_tile(k, by_k_tile):
    key = CkKey(8192, k)
    for instance in BY_ID.values():
        assert [each for each in range(1, 65) if not instance.why_not(key, each)] == by_k_tile[instance.block_k]
    assert kbatches(key) == by_k_tile[64]


def test_each_rule_names_itself():
    assert "wrong scales" in BY_ID[36].why_not(CkKey(8192, 29696), 16)
    assert "K tile" in BY_ID[37].why_not(CkKey(8192, 29696), 8)
    assert BY_ID[18].why_not(CkKey(8192, 384), 1) is None
    assert "4 pipeline steps" in BY_ID[30].why_not(CkKey(8192, 384), 1)
    assert "multiple of 8" in BY_ID[36].why_not(CkKey(8196, 8192), 1)


def test_names_and_symbols_are_distinct_where_type_strings_are_not():
    ids = collections.defaultdict(list)
    for each in BY_ID.values():
        ids[each.type_string].append(each.id)
    assert [group for group in ids.values() if group[1:]] == [[5, 13], [6, 7], [8, 16]]
    assert len(BY_NAME) == len({each.symbol for each in BY_ID.values()}) == 34


def test_an_instance_is_spelled_as_ck_and_rtp_llm_spell_it():
    assert BY_ID[30].symbol == "int4_dequant_gemm_128x32x64x128_32_32x32_1x1_16x8x1_4x32x1_32_1x16x1x8_8_intrawave_v4"
    assert BY_ID[30].type_string == (
        "DeviceGemmXdlUniversal<Default, RCR> BlkSize: 128, BlkTile: 32x64x128, WaveTile: 32x32, WaveMap: 1x1, "
        "VmemReadVec: 8x32, BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v4, "
        "BlkGemmPipelinePrefetchStages: 3"
    )
