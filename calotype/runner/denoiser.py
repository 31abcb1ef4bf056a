"""One denoising forward for a batch of requests: from their states to a guided prediction for each."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from calotype.attention import DiffusionPagedAttentionRow
from calotype.kv import DiffusionKVMetadata, SequenceAllocation
from calotype.models.family import NativeFamily
from calotype.models.state import DiffusionRequestState
from calotype.runner.activation import Activate, StepActivation
from calotype.runner.kv_backend import DiffusionKVModelRunnerBackend
from calotype.runner.packing import PackedAttention, Packer, Row
from calotype.runner.parallel import RankGrid
from calotype.runner.skipping import BlockSkipper

Predictions = dict[tuple[str, int], Tensor]
"""By request id and guidance branch, each [outputs, tokens, width]."""

# A request has the same rows step after step. As the same objects they are checked once, and compare at once.
_attention_row = functools.lru_cache(4096)(DiffusionPagedAttentionRow)


class Denoiser:
    def __init__(
        self, family: NativeFamily, backend: DiffusionKVModelRunnerBackend, grid: RankGrid, *, compiled: bool
    ) -> None:
        self._family, self._backend, self._grid = family, backend, grid
        self._packer = Packer(grid.sequence, family.device, one_form=compiled)
        self._skipper = BlockSkipper(self._packer, grid.sequence)
        self._allocations: dict[str, DiffusionKVMetadata] = {}
        self._own: dict[str, DiffusionKVMetadata] = {}
        self._step_activation = StepActivation(backend)
        self.activate: Activate = self._step_activation

    def install(self, metadata: DiffusionKVMetadata, branches: int) -> None:
        """Mirror the part of an allocation that this rank's guidance group computes, ordered by branch."""
        group = self._grid.guidance.rank
        sequences = sorted(metadata.sequences, key=lambda sequence: sequence.sequence_id % branches)
        own = DiffusionKVMetadata(
            metadata.request_id,
            metadata.allocation_generation,
            tuple(sequence for sequence in sequences if sequence.guidance_group == group),
            tuple(context for context in metadata.contexts if context.guidance_group == group),
        )
        if own.sequences:
            self._backend.install_diffusion_kv_metadata(own)
        self._allocations[metadata.request_id], self._own[metadata.request_id] = metadata, own
        self.forget_batches()

    def remove(self, request_ids: Sequence[str]) -> None:
        self._backend.remove_diffusion_kv_requests(request_ids)
        for request_id in request_ids:
            self._allocations.pop(request_id, None)
            self._own.pop(request_id, None)
        self.forget_batches()

    def spare_pool_bytes(self, state: DiffusionRequestState) -> int:
        """What the pool would give back if it held this request's pages alone."""
        assert self._backend.kv_cache_config is not None
        own_pages = max(1, self._allocations[state.request_id].num_pages)
        return (self._backend.kv_cache_config.num_blocks - own_pages) * self._backend.page_bytes()

    def forget_batches(self) -> None:
        self._packer.forget()
        self.activate = self._step_activation

    def predict(self, states: Sequence[DiffusionRequestState]) -> Predictions:
        """Run this rank's rows, which must share an expert. No state changes until `commit`."""
        self._skipper.discard()
        self._write_contexts(states)
        rows = [row for state in states for row in self._rows(state)]
        if not rows:
            return {}
        expert = self._family.expert(states[0])
        transformer = self._family[expert]
        if any(state.sampling.quality == "fast" for state in states) and len(transformer.blocks) > 1:
            targets = self._skipper.predict(rows, transformer, self.activate)
        else:
            with self.activate(tuple(row.attention for row in rows)) as adapter:
                batch, packing = self._packer.pack(rows, transformer, adapter)
                targets = self._grid.sequence.join(self._family.denoise_step(batch, expert), packing.target_lengths)
        firsts = [row for row in rows if row.output == 0 and row.target_len]
        parts = targets.split([_outputs(row.state) * row.target_len for row in firsts])
        return {
            (row.state.request_id, row.branch): part.view(-1, row.target_len, part.shape[-1])
            for row, part in zip(firsts, parts, strict=True)
        }

    def commit(self, states: Sequence[DiffusionRequestState], predictions: Predictions) -> list[Tensor]:
        """After all ranks have succeeded: note what is now in pages, and combine each request's branches."""
        self._skipper.commit()
        for state in states:
            allocation = self._allocations[state.request_id]
            for sequence in allocation.sequences:
                state.stored[sequence.sequence_id] = _lengths(state, sequence)[0]
            for context in allocation.contexts:
                state.stored[context.context_id] = context.num_tokens
        if self._grid.guidance.size > 1:
            predictions = self._exchange_branches(states, predictions)
        guided = []
        for state in states:
            prediction = predictions[state.request_id, 0]
            if state.do_true_cfg:
                negative = predictions[state.request_id, 1]
                prediction = negative + self._family.guidance_scale(state) * (prediction - negative)
            guided.append(prediction)
        return guided

    def _exchange_branches(self, states: Sequence[DiffusionRequestState], own: Predictions) -> Predictions:
        """Each branch was computed by exactly one group, so a sum over zeros hands it to the other unchanged."""
        shapes = {
            (state.request_id, branch): state.latents.shape
            for state in states
            if state.latents is not None
            for branch in range(1 + state.do_true_cfg)
        }
        sizes = [shape.numel() for shape in shapes.values()]
        flat = torch.zeros(sum(sizes), dtype=self._family.dtype, device=self._family.device)
        everything = {key: part.view(shapes[key]) for key, part in zip(shapes, flat.split(sizes), strict=True)}
        for key, prediction in own.items():
            everything[key].copy_(prediction)
        self._grid.guidance.all_reduce(flat)
        return everything

    def _rows(self, state: DiffusionRequestState) -> Iterator[Row]:
        """Ordered by branch, then output. Outputs share a prefix, which the first of them writes."""
        family, chunked, branches = self._family, bool(state.plan.chunks), 1 + state.do_true_cfg
        request_id = state.request_id
        for sequence in self._own[request_id].sequences:
            number = sequence.sequence_id
            owner, branch = divmod(number, branches)
            prefix_len, target_len = _lengths(state, sequence)
            context = family.context_id(state, branch)
            start = state.stored[number]
            prefix = family.prefix_segments(state, branch, owner) if start < prefix_len else []
            if chunked and prefix:
                history = _attention_row(request_id, prefix_len, prefix_len, number, read_context_id=context)
                yield Row(state, branch, owner, history, prefix, 0, writes_pages=True)
                start, prefix = prefix_len, []
            for output in [owner] if chunked else range(_outputs(state)):
                end, zero_keys = prefix_len + target_len, family.zero_keys(target_len)
                attention = _attention_row(
                    request_id, end - start, end, number, None, start, context, not chunked, zero_keys
                )
                segments = prefix + family.step_segments(state, branch, output)
                yield Row(state, branch, output, attention, segments, 0 if prefix else prefix_len, bool(prefix))
                start, prefix = prefix_len, []

    def _write_contexts(self, states: Sequence[DiffusionRequestState]) -> None:
        by_expert: dict[str, dict[DiffusionPagedAttentionRow, Tensor]] = {}
        for state in states:
            for context in self._own[state.request_id].contexts:
                if (start := state.stored[context.context_id]) < context.num_tokens:
                    expert, features = self._family.context_features(state, context.context_id)
                    row = DiffusionPagedAttentionRow(
                        request_id=state.request_id,
                        context_id=context.context_id,
                        query_len=context.num_tokens - start,
                        seq_len=context.num_tokens,
                        kv_start_pos=start,
                    )
                    by_expert.setdefault(expert, {})[row] = features[start:]
        for expert, pending in by_expert.items():
            with self.activate(tuple(pending)) as adapter:
                attention = PackedAttention(adapter, None, self._grid.sequence, [])
                self._family[expert].write_contexts(torch.cat(list(pending.values())), attention)


def _outputs(state: DiffusionRequestState) -> int:
    return state.sampling.num_outputs_per_prompt or 1


def _lengths(state: DiffusionRequestState, sequence: SequenceAllocation) -> tuple[int, int]:
    """The stored and the fresh tokens of a sequence at this step."""
    if not state.plan.chunks:
        return sequence.prefix_len, sequence.target_len
    chunk = state.plan.chunks[state.chunk_index]
    return chunk.history_len, chunk.target_len
