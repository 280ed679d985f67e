"""Causal attention over a paged cache of [blocks, heads, slots, head size]."""

from itertools import pairwise

import torch
from torch.nn.functional import pad, scaled_dot_product_attention


def map_slots(starts, positions, block_table, slots, block_size):
    for blocks, (start, stop) in zip(block_table, pairwise(starts.tolist()), strict=False):
        span = positions[start:stop]
        slots[start:stop] = blocks[span // block_size] * block_size + span % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = new[: len(slots)]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, s_aux=None, **_):
    """`s_aux` holds gpt-oss's sinks: for each head, the score of one more key, whose value is zero."""
    for request, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        length, blocks = int(seq_lens[request]), block_table[request].long()
        keys, values = (torch.cat(list(cache[blocks]), 1)[:, :length].float() for cache in (key_cache, value_cache))
        visible = torch.arange(length) <= torch.arange(length - (stop - start), length)[:, None]
        queries = query[start:stop].float().movedim(0, 1)
        sinks = torch.full([len(queries)], -torch.inf) if s_aux is None else s_aux.float()
        masked = torch.where(visible, 0, -torch.inf).expand(len(queries), -1, -1)
        scores = torch.cat([masked, sinks[:, None, None].expand(-1, stop - start, 1)], 2)
        keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
        mixed = scaled_dot_product_attention(queries, keys, values, scores, scale=scale, enable_gqa=True)
        output[start:stop] = mixed.movedim(1, 0)
