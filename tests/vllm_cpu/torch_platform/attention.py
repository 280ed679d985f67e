"""Causal attention over a paged cache of [blocks, heads, slots, head size]."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention


def map_slots(starts, positions, block_table, slots, block_size):
    for blocks, (start, stop) in zip(block_table, pairwise(starts.tolist()), strict=False):
        span = positions[start:stop]
        slots[start:stop] = blocks[span // block_size] * block_size + span % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = new[: len(slots)]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    for request, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        length, blocks = int(seq_lens[request]), block_table[request].long()
        keys, values = (torch.cat(list(cache[blocks]), 1)[:, :length].float() for cache in (key_cache, value_cache))
        visible = torch.arange(length) <= torch.arange(length - (stop - start), length)[:, None]
        queries = query[start:stop].float().movedim(0, 1)
        mixed = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        output[start:stop] = mixed.movedim(1, 0)
