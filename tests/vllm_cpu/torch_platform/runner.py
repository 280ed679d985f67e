"""The bookkeeping that later releases' CPU runner does in C++. Sampling is greedy, without draft tokens."""

from itertools import pairwise

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu import warmup


def install():
    warmup.warmup_kernels = lambda *_: None  # It tries every kind of sampling.
    for function in (
        gather_block_table,
        compute_slot_mapping,
        prepare_prefill_inputs,
        prepare_pos_seq_lens,
        combine_sampled_and_draft_tokens,
        post_update,
        gumbel_sample,
    ):
        setattr(_cpu_ops, f"{function.__name__}_cpu", function)


def _batch(requests, starts):
    """Each request's row in the batch, its row in the runner's state, and the start and stop of its tokens."""
    spans = zip(requests.tolist(), pairwise(starts.tolist()), strict=False)
    return [(row, request, *span) for row, (request, span) in enumerate(spans)]


def gather_block_table(table, out, requests, *_):
    out[: len(requests)] = table[requests.long()]


def compute_slot_mapping(table, slots, requests, starts, positions, block_size, is_enabled, padding):
    slots[:] = padding
    for _, request, start, stop in _batch(requests, starts) if is_enabled else ():
        span = positions[start:stop]
        slots[start:stop] = table[request, span // block_size] * block_size + span % block_size


def prepare_prefill_inputs(ids, _, requests, starts, tokens, prompt_lengths, computed):
    for _, request, start, stop in _batch(requests, starts):
        if computed[request] < prompt_lengths[request]:
            ids[start:stop] = tokens[request, computed[request] :][: stop - start]


def prepare_pos_seq_lens(requests, starts, computed, positions, lengths):
    lengths[:] = 0
    for row, request, start, stop in _batch(requests, starts):
        lengths[row] = computed[request] + stop - start
        positions[start:stop] = torch.arange(computed[request], lengths[row])


def combine_sampled_and_draft_tokens(ids, requests, last_sampled, starts, lengths, prompt_lengths, *_):
    batch = _batch(requests, starts)
    for row, request, _, stop in batch:
        if lengths[row] > prompt_lengths[request]:
            ids[stop - 1] = last_sampled[request].item()
    return torch.tensor([stop - 1 for *_, stop in batch])


def post_update(requests, computed, last_sampled, _, sampled, sampled_counts, __, starts, tokens, totals):
    for row, request, start, stop in _batch(requests, starts):
        computed[request] += stop - start
        if sampled_counts[row]:
            tokens[request, totals[request]] = last_sampled[request] = sampled[row, 0].item()
            totals[request] += 1


def gumbel_sample(logits, *_):
    return logits.argmax(-1)
