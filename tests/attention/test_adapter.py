from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from calotype.attention import (
    BlockTables,
    DiffusionPagedAttentionAdapter,
    DiffusionPagedAttentionLayerAdapter,
    DiffusionPagedAttentionMetadata,
    DiffusionPagedAttentionRowBinding,
    FullAttentionSpans,
)
from calotype.attention.plan import QuerySegment
from calotype.attention.torch_backend import TorchBackend
from calotype.kv import KVCacheConfig
from tests.attention.support import (
    GROUPS,
    HEAD_SIZE,
    HEADS,
    KV_HEADS,
    PAGE,
    allocation,
    context,
    layer,
    ready_backend,
    row,
    sequence,
)

DENOISE = row(4, kv_start_pos=20)


@pytest.fixture
def backend():
    """Sequences 0 and 1 of "a" share pages 5 and 2; "b" has no page."""
    backend = ready_backend(options={"max_num_seqs": 1, "max_outputs": 1, "max_model_len": 64})
    backend.install_diffusion_kv_metadata(allocation("a", 1, (sequence(0), sequence(1)), (context(),)))
    backend.install_diffusion_kv_metadata(allocation("b", 2, (sequence(0, 0, ()),)))
    return backend


@pytest.fixture
def adapter(backend):
    return backend.get_paged_attention_adapter()


def inputs(*token_shape):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*token_shape, heads, HEAD_SIZE, generator=generator) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def active(adapter, *rows):
    return adapter.activate(adapter.prepare_batch(rows))


def test_a_layer_adapter_holds_its_ranks_share():
    attn_backend = TorchBackend()
    wrapped = DiffusionPagedAttentionLayerAdapter("one", *layer(12, 6), attn_backend, head_parallel_size=3)
    assert (wrapped.layer_name, wrapped.num_heads, wrapped.num_kv_heads, wrapped.kv_cache) == ("one", 4, 2, None)
    assert wrapped.head_size == wrapped.head_size_v == HEAD_SIZE
    assert wrapped.get_kv_cache_spec() == wrapped.spec == layer(kv_heads=2)[1]
    assert wrapped.get_attn_backend() is attn_backend
    with pytest.raises(RuntimeError, match="never bound"):
        wrapped.bound_cache()


@pytest.mark.parametrize(
    ("declared", "options", "cause"),
    [
        (layer(3, 2), {}, "multiple"),
        (layer(4, 2), {"head_parallel_size": 4}, "divided"),
        (layer(0, 1), {}, "num_heads"),
        (layer(), {"head_size_v": 4}, "head_size_v"),
        (layer(dtype="int8"), {}, "dtype"),
        ((SimpleNamespace(num_heads=4, softmax_scale=-1.0, causal=False), layer()[1]), {}, "softmax_scale"),
    ],
)
def test_impossible_layers_are_refused(declared, options, cause):
    with pytest.raises(ValueError, match=cause):
        DiffusionPagedAttentionLayerAdapter("one", *declared, TorchBackend(), **options)


def test_an_adapter_can_stand_alone(adapter):
    tables = BlockTables(2, 64, PAGE)
    arguments = {
        "layers": adapter.layers,
        "kv_cache_config": KVCacheConfig(12, GROUPS),
        "attn_groups": adapter.attn_groups,
        "block_tables": tables,
        "resolve_row": lambda *identity: DiffusionPagedAttentionRowBinding(row_index=0, max_seq_len=2),
        "device": "cpu",
    }
    tables.add_row(((3,), ()))
    batch = DiffusionPagedAttentionAdapter(**arguments).prepare_batch([row(3, 3)])
    assert batch.slot_mappings[0].tolist() == [48, 49, -1]
    with pytest.raises(ValueError, match="another adapter"), adapter.activate(batch):
        pass
    for change in ({"layers": {}}, {"attn_groups": [("full", "causal", "cross")]}, {"attn_groups": [("full",)] * 2}):
        with pytest.raises(ValueError, match=r"layer|attn_groups"):
            DiffusionPagedAttentionAdapter(**arguments | change)


def test_a_batch_keeps_the_callers_order(adapter):
    rows = (row(2, 2, "b"), row(2, 3, context_id="prompt", kv_start_pos=1), row(8, 22, kv_start_pos=14))
    batch = adapter.prepare_batch(rows)
    assert (batch.rows, batch.num_tokens) == (rows, 12)
    assert batch.row_indices.tolist() == [3, 2, 0]
    assert batch.seq_lens.tolist() == [2, 3, 22]
    assert batch.query_start_loc.tolist() == [0, 2, 4, 12]
    assert batch.row_indices.dtype == batch.seq_lens.dtype == batch.query_start_loc.dtype == torch.int32
    assert (batch.positions.tolist(), batch.positions.dtype) == ([0, 1, 1, 2, *range(14, 22)], torch.int64)
    assert [table.tolist() for table in batch.block_tables] == [[[0, 0], [0, 0], [5, 2]], [[0], [7], [0]]]
    assert batch.slot_mappings.tolist() == [
        [-1, -1, -1, -1, 94, 95, 32, 33, 34, 35, -1, -1],
        [-1, -1, 113, 114, *[-1] * 8],
    ]
    assert batch.slot_mappings_by_layer.keys() == batch.attn_metadata.keys() == {"full", "causal", "cross"}
    assert batch.slot_mappings_by_layer["cross"].tolist() == batch.slot_mappings[1].tolist()


@pytest.mark.parametrize(
    ("rows", "error", "cause"),
    [
        ([], ValueError, "1 to 12 rows"),
        ([DENOISE] * 13, ValueError, "1 to 12 rows"),
        ([row(12 * 64 + 1, 12 * 64 + 1, "b")], ValueError, "at most 768 tokens"),
        ([row(), row(5, kv_start_pos=19)], ValueError, "token 3 of page 2"),
        ([row(), row(sequence_id=1)], ValueError, "same slot"),
        ([row(3, kv_start_pos=21)], ValueError, "beyond its allocation"),
        ([row(3, 21)], ValueError, "beyond its allocation"),
        ([row(request_id="unknown")], KeyError, "unknown"),
        ([row(read_context_id="unknown")], KeyError, "unknown"),
    ],
)
def test_a_refused_batch_leaves_the_previous_one_valid(adapter, rows, error, cause):
    previous = adapter.prepare_batch([row(), DENOISE, DENOISE, row(store=False)])
    with pytest.raises(error, match=cause):
        adapter.prepare_batch(rows)
    assert adapter.is_valid(previous)


def test_activation(adapter):
    old, batch = adapter.prepare_batch([row()]), adapter.prepare_batch([row()])
    with pytest.raises(ValueError, match="stale"), adapter.activate(old):
        pass
    with pytest.raises(ZeroDivisionError), adapter.activate(batch):
        raise ZeroDivisionError
    with pytest.raises(RuntimeError, match="active batch"):
        adapter.prepare_layer_context("full", *inputs(24))
    with adapter.activate(batch) as entered:
        assert entered is adapter
        for refused in (
            adapter.activate(batch).__enter__,
            adapter.invalidate_prepared_batches,
            lambda: adapter.prepare_batch([row()]),
        ):
            with pytest.raises(RuntimeError, match="during a forward"):
                refused()
        with pytest.raises(KeyError):
            adapter.prepare_layer_context("unknown", *inputs(24))
    adapter.invalidate_prepared_batches()
    with pytest.raises(ValueError, match="stale"), adapter.activate(batch):
        pass


def test_a_context_only_arranges_and_a_forward_stores_only_when_it_must(backend, adapter):
    query, key, value = inputs(24)
    with active(adapter, row()):
        arranged = adapter.prepare_layer_context("full", query, key, value)
    assert backend.pool.isnan().all()
    assert (arranged.layer, arranged.piecewise_plan) == (adapter.layers["full"], None)
    assert arranged.piecewise_native_metadata == ()
    assert arranged.query is query and arranged.key_write is key and arranged.value_write is value
    assert (arranged.slot_mapping >= 0).sum() == 20
    with mock.patch.object(adapter.layers["full"].impl, "store") as store:
        for rows, calls in (([DENOISE] * 6, 0), ([row(store=False)], 0), ([row()], 1)):
            with active(adapter, *rows):
                adapter.attend("full", query, key, value)
            assert store.call_count == calls


@pytest.mark.parametrize(
    ("which", "change"),
    [
        (0, lambda tensor: tensor[..., :4]),
        (0, lambda tensor: tensor[1:]),
        (0, lambda tensor: tensor.unflatten(0, (2, 12))),
        (0, lambda tensor: tensor[None, :20]),
        (0, lambda tensor: tensor[None, None]),
        (0, lambda tensor: tensor.half()),
        (1, lambda tensor: tensor[None]),
        (1, lambda tensor: tensor[:, :1]),
        (1, lambda tensor: tensor.to("meta")),
        (2, lambda tensor: tensor.double()),
        (2, lambda tensor: None),
    ],
)
def test_inputs_of_another_shape_dtype_or_device_are_refused(adapter, which, change):
    tensors = inputs(24)
    tensors[which] = change(tensors[which])
    with active(adapter, row()), pytest.raises(ValueError, match=r"must|needs"):
        adapter.prepare_layer_context("full", *tensors)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(("lengths", "width"), [((6, 6), 6), ((3, 6), 6), ((6, 6), 8)])
def test_batched_inputs_give_the_packed_result_and_padding_goes_nowhere(backend, adapter, merged, lengths, width):
    rows = (row(lengths[0], lengths[0]), row(lengths[1], lengths[1], "b"))
    is_real = torch.arange(width) < torch.tensor(lengths)[:, None]
    batched = [tensor.masked_fill(~is_real[..., None, None], 1e9) for tensor in inputs(2, width)]
    batched = [tensor.flatten(2) if merged else tensor for tensor in batched]
    with active(adapter, *rows):
        arranged = adapter.prepare_layer_context("full", *batched)
        output, pool = adapter.attend("full", *batched), backend.pool.clone()
        backend.pool.fill_(torch.nan)
        expected = adapter.attend("full", *(tensor[is_real] for tensor in batched))
    assert (arranged.query_token_shape, arranged.query_has_head_dims) == ((2, width), not merged)
    if is_real.all():
        assert arranged.output_scatter_indices is None
    else:
        assert arranged.output_scatter_indices.tolist() == is_real.flatten().nonzero().flatten().tolist()
    assert output.shape == batched[0].shape
    assert (output[~is_real] == 0).all()
    torch.testing.assert_close(output[is_real], expected)
    torch.testing.assert_close(pool, backend.pool, equal_nan=True)


def test_only_full_attention_can_read_pages_after_the_fresh_tokens(adapter):
    with active(adapter, row(4, 20, store=False)):
        adapter.prepare_layer_context("full", *inputs(4))
        for name, spans in (("causal", None), ("full", FullAttentionSpans([[]]))):
            with pytest.raises(ValueError, match="end at seq_len"):
                adapter.prepare_layer_context(name, *inputs(4), omni_attn_metadata=spans)


def test_cross_attention_needs_a_context_for_every_row_and_no_key(adapter):
    query, key, value = inputs(8)
    reader = row(4, kv_start_pos=20, read_context_id="prompt")
    for rows, name, fresh, cause in (
        ([DENOISE, DENOISE], "cross", (None, None), "too few pages"),
        ([row(8, 8, "b")], "cross", (None, None), "needs a key"),
        ([reader, DENOISE], "cross", (None, None), "reads no context"),
        ([reader, reader], "cross", (key, value), "must be None"),
        ([reader, reader], "full", (None, None), "needs a key"),
    ):
        with active(adapter, *rows), pytest.raises(ValueError, match=cause):
            adapter.attend(name, query, *fresh)


def test_the_plan_cuts_each_row_and_lasts_while_the_spans_are_equal(adapter):
    def arrange(name, spans):
        return adapter.prepare_layer_context(name, *inputs(18), omni_attn_metadata=FullAttentionSpans(spans))

    spans = [[(2, 6), (8, 14), (16, 20)], []]
    batch = adapter.prepare_batch([row(14, kv_start_pos=10), row(4, 4, "b")])
    with adapter.activate(batch):
        first = arrange("full", spans)
        assert arrange("causal", spans).piecewise_plan is first.piecewise_plan
        with pytest.raises(ValueError, match="same full_attn_spans"):
            arrange("causal", [[], []])
    assert first.native_metadata is batch.attn_metadata["full"]
    assert first.piecewise_plan.segments == (
        (
            QuerySegment(0, 4, 4, False),
            QuerySegment(4, 6, 6, True),
            QuerySegment(6, 10, 10, False),
            QuerySegment(10, 14, 14, True),
        ),
        (QuerySegment(0, 4, 4, True),),
    )
    with adapter.activate(batch):
        assert arrange("full", spans).piecewise_native_metadata[0] is first.piecewise_native_metadata[0]
    with adapter.activate(batch):
        assert arrange("full", [[], []]).piecewise_native_metadata[0].segments[0] == (QuerySegment(0, 14, 14, True),)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (FullAttentionSpans([[], []]), "describes 2 rows"),
        (FullAttentionSpans([[(20, 25)]]), "beyond seq_len"),
        (SimpleNamespace(full_attn_spans=[[]], attn_mask=torch.ones(24, 24)), "must be FullAttentionSpans"),
    ],
)
def test_spans_must_fit_the_batch_and_come_alone(adapter, metadata, cause):
    with active(adapter, row()), pytest.raises(ValueError, match=cause):
        adapter.attend("full", *inputs(24), metadata)


def test_a_runtime_prepares_once_per_phase_and_always_closes(backend, adapter):
    runtime, scope = backend.activate_paged_attention_metadata(DiffusionPagedAttentionMetadata((row(),), (DENOISE,)))
    with (
        mock.patch.object(adapter, "prepare_batch", wraps=adapter.prepare_batch) as prepare,
        pytest.raises(ZeroDivisionError),
        scope as entered,
    ):
        assert entered is runtime and prepare.call_count == 0
        for step in (0, 0, 1, 2, 3):
            assert runtime.ensure_active(step) is adapter
            assert adapter.attend("full", *inputs(4 if step else 24)).isfinite().all()
        raise ZeroDivisionError
    assert prepare.call_count == 2
    assert backend.remove_diffusion_kv_requests(["a"]) == 3  # refused if the forward were still open
    runtime.close()
    with pytest.raises(RuntimeError, match="closed"):
        runtime.ensure_active(0)
