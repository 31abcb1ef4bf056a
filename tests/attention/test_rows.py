import dataclasses

import pytest

from calotype.attention import DiffusionPagedAttentionMetadata, DiffusionPagedAttentionRow, FullAttentionSpans
from tests.attention.support import row


def test_a_row_is_an_immutable_value_with_an_identity():
    assert row(sequence_id=3).identity == ("a", 3, None)
    assert row(context_id="prompt").identity == ("a", None, "prompt")
    assert len({row(), row(), row(store=False)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        row().query_len = 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"request_id": ""}, "request_id"),
        ({"sequence_id": None}, "exactly one"),
        ({"context_id": "prompt"}, "exactly one"),
        ({"sequence_id": -1}, "sequence_id"),
        ({"sequence_id": True}, "sequence_id"),
        ({"sequence_id": None, "context_id": ""}, "context_id"),
        ({"sequence_id": None, "context_id": "prompt", "read_context_id": "prompt"}, "only a sequence row"),
        ({"read_context_id": ""}, "read_context_id"),
        ({"query_len": 0}, "query_len"),
        ({"query_len": 4.0}, "query_len"),
        ({"seq_len": 0}, "seq_len"),
        ({"kv_start_pos": -1}, "kv_start_pos"),
        ({"kv_start_pos": 7}, "beyond seq_len"),
        ({"num_zero_keys": -1}, "num_zero_keys"),
    ],
)
def test_a_bad_row_names_its_fault(change, cause):
    valid = {"request_id": "a", "query_len": 4, "seq_len": 10, "sequence_id": 0, "kv_start_pos": 6}
    DiffusionPagedAttentionRow(**valid)
    with pytest.raises(ValueError, match=cause):
        DiffusionPagedAttentionRow(**valid | change)


@pytest.mark.parametrize(
    "spans", [[(2, 2)], [(3, 1)], [(-1, 2)], [(4, 6), (0, 2)], [(0, 3), (2, 5)], [(0, 2.0)], [(0, 1, 2)], None]
)
def test_spans_are_sorted_disjoint_and_not_empty(spans):
    with pytest.raises(ValueError, match="span"):
        FullAttentionSpans([spans])


def test_spans_are_copied_and_may_touch():
    assert FullAttentionSpans([[[0, 2], [2, 4]], []]).full_attn_spans == (((0, 2), (2, 4)), ())


def test_step_zero_has_the_prefill_rows_and_later_steps_the_denoise_rows():
    metadata = DiffusionPagedAttentionMetadata((row(),), (row(4, kv_start_pos=20),))
    assert [metadata.rows_for_step(step)[0].query_len for step in (0, 1, 9)] == [24, 4, 4]
    for step in (None, -1, 1.0, True):
        with pytest.raises(ValueError, match="step_idx"):
            metadata.rows_for_step(step)


@pytest.mark.parametrize(("prefill", "denoise"), [((), ()), ((0,), ()), ((0,), (1,)), ((0, 1), (1, 0))])
def test_both_phases_need_the_same_identities(prefill, denoise):
    with pytest.raises(ValueError, match="prefill_rows and denoise_rows"):
        DiffusionPagedAttentionMetadata(*(tuple(row(sequence_id=i) for i in ids) for ids in (prefill, denoise)))
