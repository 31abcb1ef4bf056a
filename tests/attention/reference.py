"""Seeded random forwards through the real adapter, compared with attention written out in float64."""

import random

import torch

from calotype.attention import FullAttentionSpans
from calotype.kv import pages_for
from tests.attention.support import allocation, context, ready_backend, row, sequence, three_layers

# Largest absolute error for unit normal inputs. The 16-bit ones are a few roundings of an output near 4.
TOLERANCE = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


def exact_attention(query, key, value, limits, scale, num_zero_keys=0):
    """Query i sees the first `limits[i]` keys."""
    query, key, value = (tensor.double().cpu() for tensor in (query, key, value))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    scores.masked_fill_(torch.arange(len(key)) >= torch.tensor(limits)[:, None], -torch.inf)
    weights = torch.cat([scores, scores.new_zeros(*scores.shape[:2], num_zero_keys)], dim=2).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights[:, :, : len(key)], value)


def visible_keys(this_row, spans):
    positions = range(this_row.kv_start_pos, this_row.kv_start_pos + this_row.query_len)
    if spans is None:
        return [this_row.seq_len for _ in positions]
    return [next((end for start, end in spans if start <= p < end), p + 1) for p in positions]


def random_spans(rng, seq_len):
    cuts = sorted({0, seq_len, *(rng.randint(0, seq_len) for _ in range(rng.randint(0, 4)))})
    return tuple((cuts[i], cuts[i + 1]) for i in range(len(cuts) - 1) if rng.random() < 0.6)


class Scenario:
    """Requests with scattered, partly filled pages. Every slot that no row has written holds NaN."""

    def __init__(self, seed, attn_backend, dtype, head_size, longest, most_requests, device="cpu"):
        self.rng = rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype, self.device, self.head_size, self.longest = dtype, device, head_size, longest
        self.heads, self.kv_heads = rng.choice([(1, 1), (2, 1), (2, 2), (4, 2), (3, 1)])
        page, count = rng.choice([16, 16, 32, 64, 128]), rng.randint(1, most_requests)
        layers = three_layers(
            heads=self.heads, kv_heads=self.kv_heads, head_size=head_size, dtype=dtype, block_size=page
        )
        free = list(range(2 * count * pages_for(longest, page) + 1))
        rng.shuffle(free)
        self.backend = ready_backend(layers, len(free), attn_backend=attn_backend, device=device)
        self.adapter = self.backend.get_paged_attention_adapter()
        self.scale = self.adapter.layers["full"].softmax_scale
        self.prefixes, self.contexts = {}, {}
        for name in map(str, range(count)):
            prefix_len = rng.choice([0, min(page, longest), *(rng.randint(1, longest) for _ in range(4))])
            text_len = rng.randint(1, longest)
            own, text = ([free.pop() for _ in range(pages_for(n, page))] for n in (prefix_len, text_len))
            sequences = (sequence(0, prefix_len, own), sequence(2, prefix_len, own))
            contexts = (context("prompt", text_len, text),)
            self.backend.install_diffusion_kv_metadata(allocation(name, 1, sequences, contexts))
            self.prefixes[name] = self.noise(prefix_len, 2, self.kv_heads)
            self.contexts[name] = self.noise(text_len, 2, 1)

    def noise(self, *shape):
        values = torch.randn(*shape, self.head_size, generator=self.generator)
        return values.to(self.device, getattr(torch, self.dtype))

    def compare(self, actual, expected):
        assert actual.dtype == getattr(torch, self.dtype)
        torch.testing.assert_close(actual.double().cpu(), torch.cat(expected), rtol=0, atol=TOLERANCE[self.dtype])

    def check_self_attention(self):
        rng = self.rng
        mode = rng.choice(["full", "causal", "spans", "spans"])
        name = rng.choice(["full", "causal"]) if mode == "spans" else mode
        # Equal targets let the torch backend batch its rows.
        same_target = rng.choice([None, rng.randint(1, self.longest)])
        prefill, denoise = [], []
        for request, prefix in self.prefixes.items():
            stored, target = len(prefix), same_target or rng.randint(1, self.longest)
            zeros = rng.choice([0, 0, 0, rng.randint(1, 127)])
            cached = rng.choice([0, rng.randint(0, stored)])
            self.store(name, [row(cached, cached, request)] if cached else [], [prefix[:cached]])
            end = stored + (rng.choice([0, target]) if cached < stored else target)
            prefill.append(row(end - cached, end, request, kv_start_pos=cached))
            reader = {"sequence_id": rng.choice([0, 2]), "num_zero_keys": zeros}
            denoise.append(row(target, stored + target, request, kv_start_pos=stored, **reader))
            if rng.random() < 0.4:  # it reads the pages that the row above writes in the same forward
                prefill.append(denoise[-1])
            if stored and rng.random() < 0.4:  # fresh tokens that replace stored ones, and must leave them alone
                start = rng.randrange(stored)
                length = rng.randint(1, stored - start)
                seq_len = stored if mode == "full" else start + length
                denoise.insert(0, row(length, seq_len, request, kv_start_pos=start, store=False, **reader))
        rng.shuffle(prefill)
        self.forward(name, mode, prefill)
        self.forward(name, mode, denoise)

    def store(self, name, rows, parts):
        if rows:
            with self.adapter.activate(self.adapter.prepare_batch(rows)):
                self.adapter.store(name, *torch.cat(parts).unbind(1))

    def forward(self, name, mode, rows):
        spans = [{"full": None, "causal": (), "spans": random_spans(self.rng, each.seq_len)}[mode] for each in rows]
        fused, expected = [], []
        for each, own_spans in zip(rows, spans, strict=True):
            prefix, fresh = self.prefixes[each.request_id], slice(each.kv_start_pos, each.fresh_end)
            whole = torch.cat([prefix, self.noise(each.seq_len, 2, self.kv_heads)])[: each.seq_len]
            if not each.store:
                whole[fresh] = self.noise(each.query_len, 2, self.kv_heads)
            query = self.noise(each.query_len, self.heads)
            fused.append(torch.cat([query, whole[fresh].flatten(1, 2)], dim=1))
            limits = visible_keys(each, own_spans)
            expected.append(exact_attention(query, *whole.unbind(1), limits, self.scale, each.num_zero_keys))
        query, key, value = torch.cat(fused).split([self.heads, self.kv_heads, self.kv_heads], dim=1)
        metadata = FullAttentionSpans(tuple(spans)) if mode == "spans" else None
        with self.adapter.activate(self.adapter.prepare_batch(rows)):
            self.compare(self.adapter.attend(name, query, key, value, metadata), expected)

    def check_cross_attention(self):
        rng, same_target = self.rng, self.rng.choice([None, 7])
        cuts = {request: rng.randrange(len(text)) for request, text in self.contexts.items()}
        heads = [(request, 0, cut) for request, cut in cuts.items() if cut]
        for pieces in (heads, [(request, cut, len(self.contexts[request])) for request, cut in cuts.items()]):
            rows = [row(end - at, end, request, context_id="prompt", kv_start_pos=at) for request, at, end in pieces]
            self.store("cross", rows, [self.contexts[request][at:end] for request, at, end in pieces])
        rows, queries, expected = [], [], []
        for request, text in self.contexts.items():
            stored, target = len(self.prefixes[request]), same_target or rng.randint(1, self.longest)
            rows.append(
                row(target, stored + target, request, kv_start_pos=stored, read_context_id="prompt", num_zero_keys=5)
            )
            queries.append(self.noise(target, self.heads))
            expected.append(exact_attention(queries[-1], *text.unbind(1), [len(text)] * target, self.scale))
        with self.adapter.activate(self.adapter.prepare_batch(rows)):
            self.compare(self.adapter.attend("cross", torch.cat(queries), None, None), expected)


def check_scenario(seed, attn_backend, dtype, head_size, longest, most_requests=3, device="cpu"):
    scenario = Scenario(seed, attn_backend, dtype, head_size, longest, most_requests, device)
    scenario.check_self_attention()
    scenario.check_cross_attention()
    written = sum(tensor.numel() for tensor in (*scenario.prefixes.values(), *scenario.contexts.values()))
    assert scenario.backend.pool.isfinite().sum() == written, "a store touched a slot that is not its own"


def check_isolation(attn_backend, device="cpu", head_size=8):
    """Rows alike enough to share a call or a tile, all NaN but the middle one, whose values are all 1."""
    backend = ready_backend(three_layers(head_size=head_size), attn_backend=attn_backend, device=device)
    prefixes = (9, 3, 12)
    for page, prefix in enumerate(prefixes):
        backend.install_diffusion_kv_metadata(allocation(str(page), sequences=(sequence(0, prefix, [page]),)))
    backend.kv_caches_by_layer["full"][1, :3] = 1
    fused = torch.full((12, 8, head_size), torch.nan, device=device)
    fused[4:8] = 1
    rows = [row(4, prefix + 4, str(page), kv_start_pos=prefix) for page, prefix in enumerate(prefixes)]
    adapter = backend.get_paged_attention_adapter()
    with adapter.activate(adapter.prepare_batch(rows)):
        output = adapter.attend("full", *fused.split([4, 2, 2], dim=1))[4:8]
    torch.testing.assert_close(output, torch.ones_like(output))
