import dataclasses
import weakref

import pytest
import torch

from calotype.kv import SEQUENCE_ROLE, KVCacheConfig, KVCacheGroup
from tests.attention.support import (
    GROUPS,
    HEAD_SIZE,
    KV_HEADS,
    PAGE,
    allocation,
    context,
    layer,
    new_backend,
    ready_backend,
    row,
    sequence,
    three_layers,
)

SMALL = {"max_num_seqs": 1, "max_outputs": 1, "max_model_len": 4 * PAGE}  # 12 rows, 6 to a request


def pageless(request_id, rows):
    return allocation(request_id, sequences=tuple(sequence(number, 0, ()) for number in range(rows)))


def test_registration_returns_this_ranks_share_and_a_second_replaces_it():
    backend = new_backend(head_parallel_size=2)
    backend.register_kv_cache_layers({"old": layer()})
    specs = backend.register_kv_cache_layers({"new": layer(heads=8, kv_heads=4)})
    assert specs == {"new": layer(kv_heads=2)[1]}
    backend.initialize_kv_cache(KVCacheConfig(2, (KVCacheGroup(SEQUENCE_ROLE, ("new",)),)))
    assert backend.get_paged_attention_adapter().layers["new"].num_heads == 4
    with pytest.raises(RuntimeError, match="initialised"):
        backend.register_kv_cache_layers({"late": layer()})


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (layer(heads=8), "head geometry"),
        (layer(kv_heads=4), "head geometry"),
        (layer(head_size=16), "head geometry"),
        (layer(role="text", dtype="float16"), "one pool"),
        (layer(role="text", block_size=32), "one pool"),
    ],
)
def test_a_refused_registration_changes_nothing(other, cause):
    backend = new_backend()
    backend.register_kv_cache_layers(three_layers())
    with pytest.raises(ValueError, match=cause):
        backend.register_kv_cache_layers({"one": layer(), "other": other})
    backend.initialize_kv_cache(KVCacheConfig(2, GROUPS))


def test_before_initialisation():
    backend = new_backend()
    for call in (
        backend.page_bytes,
        backend.get_paged_attention_adapter,
        lambda: backend.initialize_kv_cache(KVCacheConfig(2, GROUPS)),
        lambda: backend.get_diffusion_kv_row("a", 0),
        lambda: backend.install_diffusion_kv_metadata(allocation()),
    ):
        with pytest.raises(RuntimeError):
            call()
    backend.refresh_block_table_layout()
    assert backend.remove_diffusion_kv_requests(["a"]) == 0
    assert (backend.pool, backend.kv_caches, backend.kv_caches_by_layer) == (None, [], {})


@pytest.mark.parametrize(
    "groups",
    [
        GROUPS[:1],
        (*GROUPS, KVCacheGroup("other", ("extra",))),
        (KVCacheGroup(SEQUENCE_ROLE, ("full", "causal", "cross")),),
        (KVCacheGroup(SEQUENCE_ROLE, ("full", "full", "causal")), GROUPS[1]),
    ],
)
def test_the_config_names_exactly_the_registered_layers(groups):
    backend = new_backend()
    backend.register_kv_cache_layers(three_layers())
    with pytest.raises(ValueError, match="registered layers"):
        backend.initialize_kv_cache(KVCacheConfig(2, groups))


def test_initialisation_is_all_or_nothing_and_happens_once():
    def allocate(shape, dtype):
        if shape[1] > 100:
            raise torch.OutOfMemoryError
        return torch.empty(shape, dtype=dtype)

    backend = new_backend(allocate=allocate, options=SMALL)
    backend.register_kv_cache_layers(three_layers())
    with pytest.raises(torch.OutOfMemoryError):
        backend.initialize_kv_cache(KVCacheConfig(101, GROUPS))
    assert backend.kv_cache_config is backend.block_tables is backend.paged_attention_adapter is None
    assert not backend.kv_caches_by_layer

    groups = list(GROUPS)
    backend.initialize_kv_cache(KVCacheConfig(3, groups))
    groups.clear()
    assert backend.kv_cache_config == KVCacheConfig(3, GROUPS)
    assert backend.block_tables.max_num_rows == 12
    with pytest.raises(RuntimeError, match="already"):
        backend.initialize_kv_cache(KVCacheConfig(3, GROUPS))


def test_groups_share_one_untouched_pool_whose_pages_can_be_copied():
    backend = ready_backend()
    views = backend.kv_caches_by_layer
    assert backend.pool.shape == (2, 12, 2 * PAGE * KV_HEADS * HEAD_SIZE)
    assert backend.page_bytes() * 12 == backend.pool.nbytes
    assert backend.pool.isnan().all()
    assert [id(view) for view in backend.kv_caches] == [id(view) for view in views.values()]
    assert views["full"].data_ptr() == views["cross"].data_ptr() != views["causal"].data_ptr()
    views["causal"][4], views["cross"][5] = 1, 2
    other = ready_backend()
    other.pool[:, [0, 9]] = backend.pool[:, [4, 5]]
    assert (other.kv_caches_by_layer["causal"][0] == 1).all()
    assert (other.kv_caches_by_layer["cross"][9] == 2).all()


def test_rows_are_the_lowest_free_with_sequences_before_contexts():
    backend = ready_backend()
    assert backend.install_diffusion_kv_metadata(pageless("first", 2))
    assert backend.install_diffusion_kv_metadata(pageless("second", 1))
    assert backend.remove_diffusion_kv_requests(["first"]) == 2
    assert backend.install_diffusion_kv_metadata(allocation("a", 1, (sequence(1), sequence(3)), (context(),)))
    assert [backend.get_diffusion_kv_row("a", number) for number in (1, 3)] == [0, 1]
    assert {backend.get_diffusion_kv_row("a", number, "prompt") for number in (None, 1, 3)} == {3}
    assert (backend.block_tables[0], backend.block_tables[3]) == (((5, 2), ()), ((), (7,)))
    for identity in (("a", 0), ("a", None), ("a", 1, "other"), ("first", 0)):
        with pytest.raises(KeyError):
            backend.get_diffusion_kv_row(*identity)


def with_sequence(**fields):
    return allocation(sequences=(sequence(9), dataclasses.replace(sequence(), **fields)))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (allocation(""), "request_id"),
        *((allocation(generation=bad), "generation") for bad in (-1, 1.0, True)),
        *((with_sequence(sequence_id=bad), "sequence_id") for bad in (-1, "0", False)),
        *((with_sequence(prefix_len=bad), "prefix_len") for bad in (-1, 20.0)),
        *((with_sequence(target_len=bad), "target_len") for bad in (-1, True)),
        *((with_sequence(cached_prefix_len=bad), "cached_prefix_len") for bad in (-1, 21)),
        *((with_sequence(block_ids=((5, bad), ())), "block id") for bad in (-1, 12, 2.0, True)),
        (allocation(sequences=(), contexts=(context(),)), "no sequence"),
        (with_sequence(sequence_id=9), "repeats"),
        (with_sequence(context_ids=("",)), "context_id"),
        (with_sequence(block_ids=((5, 2),)), "block lists"),
        (with_sequence(block_ids=((5, 2), (1,))), "needs 0 blocks"),
        (with_sequence(block_ids=((5,), ())), "needs 2 blocks"),
        (with_sequence(block_ids=((5, 2, 1), ())), "needs 2 blocks"),
        (with_sequence(prefix_len=4 * PAGE + 1, block_ids=((0, 1, 2, 3, 4), ())), "a row holds 4"),
        (allocation(contexts=(context(""),)), "context_id"),
        (allocation(contexts=(context(), context())), "repeats"),
        (allocation(contexts=(context(num_tokens=-1),)), "num_tokens"),
        (allocation(contexts=(context(cached_prefix_len=4),)), "cached_prefix_len"),
        (allocation(contexts=(context(role="sound", blocks=()),)), "no cache group"),
        (pageless("a", 7), "above 6"),
        (pageless("a", 6), "only 5 are free"),
    ],
)
def test_a_refused_install_changes_nothing(metadata, cause):
    backend = ready_backend(options=SMALL)
    backend.install_diffusion_kv_metadata(pageless("other", 6))
    backend.install_diffusion_kv_metadata(pageless("another", 1))
    adapter = backend.get_paged_attention_adapter()
    batch = adapter.prepare_batch([row(request_id="other")])
    with pytest.raises(ValueError, match=cause):
        backend.install_diffusion_kv_metadata(metadata)
    assert adapter.is_valid(batch)
    assert backend.block_tables.num_free_rows == 5
    assert backend.install_diffusion_kv_metadata(allocation(generation=0))
    assert backend.get_diffusion_kv_row("a", 0) == 7


def test_generations():
    backend = ready_backend()
    install = backend.install_diffusion_kv_metadata
    assert install(allocation(generation=5)) is True
    assert install(allocation(generation=5)) is False
    assert install(allocation(generation=7, sequences=(sequence(num_computed_tokens=20),))) is False
    for sequences in (None, (sequence(blocks=(1, 2)),)):
        with pytest.raises(ValueError, match="stale"):
            install(allocation(generation=6, sequences=sequences))
    assert backend.remove_diffusion_kv_requests([("a", 5), ("a", 8)]) == 0
    assert backend.remove_diffusion_kv_requests([("a", 7)]) == 1
    assert install(allocation(generation=1)) is True


@pytest.mark.parametrize("generation", [5, 6])
@pytest.mark.parametrize(
    ("sequences", "contexts"),
    [
        *(
            ((sequence(**change),), (context(),))
            for change in (
                {"sequence_id": 1},
                {"prefix_len": 21},
                {"target_len": 5},
                {"cached_prefix_len": 16},
                {"blocks": (2, 5)},
                {"context_ids": ("prompt",)},
            )
        ),
        *((None, other) for other in ((), (context("other"),), (context(num_tokens=4),), (context(blocks=(8,)),))),
    ],
)
def test_other_content_conflicts(generation, sequences, contexts):
    backend = ready_backend()
    backend.install_diffusion_kv_metadata(allocation("a", 5, None, (context(),)))
    with pytest.raises(ValueError, match="conflicts"):
        backend.install_diffusion_kv_metadata(allocation("a", generation, sequences, contexts))
    assert backend.remove_diffusion_kv_requests([("a", 5)]) == 2


def test_an_install_keeps_its_own_copy():
    backend, blocks = ready_backend(), [5, 2]
    metadata = allocation(sequences=(dataclasses.replace(sequence(), block_ids=[blocks, []]),))
    backend.install_diffusion_kv_metadata(metadata)
    blocks[0] = 9
    assert backend.install_diffusion_kv_metadata(allocation()) is False
    assert backend.block_tables[0] == ((5, 2), ())


def test_removal_counts_rows_and_leaves_pages_alone():
    backend = ready_backend()
    backend.install_diffusion_kv_metadata(allocation("a", 1, (sequence(0), sequence(1)), (context(),)))
    backend.install_diffusion_kv_metadata(allocation("b", 2))
    backend.pool.fill_(3)
    assert backend.remove_diffusion_kv_requests(["a", "unknown", "a", ["b", 2], ("b", 2)]) == 4
    assert backend.block_tables.num_free_rows == backend.block_tables.max_num_rows
    assert (backend.pool == 3).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.install_diffusion_kv_metadata(allocation("b")),
        lambda backend: backend.remove_diffusion_kv_requests(["a"]),
        lambda backend: backend.refresh_block_table_layout(),
    ],
)
def test_only_changes_of_rows_are_refused_in_a_forward_and_invalidate_batches(change):
    backend = ready_backend()
    backend.install_diffusion_kv_metadata(allocation())
    adapter = backend.get_paged_attention_adapter()
    batch = adapter.prepare_batch([row()])
    with adapter.activate(batch):
        assert backend.install_diffusion_kv_metadata(allocation(generation=2)) is False
        assert backend.remove_diffusion_kv_requests(["b", ("a", 1)]) == 0
        with pytest.raises(RuntimeError, match="during a forward"):
            change(backend)
    assert adapter.is_valid(batch)
    assert backend.block_tables.num_free_rows == backend.block_tables.max_num_rows - 1
    change(backend)
    assert not adapter.is_valid(batch)


def test_sleep_drops_the_pool_and_waking_binds_a_new_one():
    backend, value = ready_backend(), torch.ones(24, KV_HEADS, HEAD_SIZE)
    adapter = backend.get_paged_attention_adapter()

    def forward():
        backend.install_diffusion_kv_metadata(allocation())
        with adapter.activate(adapter.prepare_batch([row(), row(4, kv_start_pos=20)])):
            values = torch.cat([value, value[:4]])
            return adapter.attend("full", values.repeat(1, 2, 1), values, values)

    before = forward()
    with pytest.raises(RuntimeError, match="hold pages"):
        backend.release_kv_cache()
    backend.remove_diffusion_kv_requests(["a"])
    storage = weakref.ref(backend.pool.untyped_storage())
    assert storage() is not None
    backend.release_kv_cache()
    assert storage() is None
    with pytest.raises(RuntimeError, match="released"):
        forward()
    backend.refresh_block_table_layout()
    torch.testing.assert_close(forward(), before)
    pool = backend.pool
    backend.refresh_block_table_layout()
    assert backend.pool is pool
