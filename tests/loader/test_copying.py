"""Weights are read by several threads, and only those that are wanted."""

import dataclasses
import threading

import pytest
import torch

from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.layers.shards import Alone
from calotype.loader import copying
from calotype.loader.components import Loader
from calotype.loader.stored import StoredTensors
from tests.loader.test_weights import CPU, build, open_weights
from tests.support import checkpoint, eventually


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(copying, "_PIECE_BYTES", 256)


@pytest.mark.parametrize("shape", [(1000,), (37, 30), (3, 500), (9, 8, 3, 3)], ids=str)
def test_slices_are_copied_and_converted(shape):
    source = torch.randn(shape)[..., 1:]
    whole = torch.zeros(shape, dtype=torch.bfloat16)
    copying.copy_in_pieces(whole[..., :-1], source)
    assert torch.equal(whole[..., :-1], source.bfloat16()) and not whole[..., -1].any()


def test_pieces_are_read_side_by_side_and_while_the_first_is_copied(monkeypatch):
    source = torch.arange(1.0, 5).repeat_interleave(64).view(4, 64)
    target = torch.zeros_like(source)
    together = threading.Barrier(3, timeout=10)

    def read_slowly(piece):
        if piece[0, 0] > 1:
            together.wait()
            eventually(lambda: target[0].all())
        return piece

    monkeypatch.setattr(copying, "_read_pages", read_slowly)
    assert torch.equal(copying.copy_in_pieces(target, source), source)


def test_a_rank_gets_the_same_weights_in_pieces_as_whole(monkeypatch):
    folder = Checkpoint(checkpoint("flux2-klein"))
    in_pieces = build("flux2-klein", open_weights(folder, 1, 2), folder).state_dict()
    monkeypatch.setattr(copying, "_PIECE_BYTES", 2**30)
    whole = build("flux2-klein", open_weights(folder, 1, 2), folder).state_dict()
    torch.testing.assert_close(in_pieces, whole, rtol=0, atol=0)


def test_the_layers_that_a_family_drops_are_not_read(monkeypatch):
    folder = checkpoint("flux2-klein")
    loader = Loader(Checkpoint(folder), DiffusionConfig(str(folder)), CPU, torch.float32, Alone(), True, print)
    whole = loader.model("text_encoder").state_dict()
    names = []
    read = StoredTensors.read
    monkeypatch.setattr(StoredTensors, "read", lambda self, name, where: names.append(name) or read(self, name, where))
    layer = "model.layers.1.mlp.up_proj"
    part = dataclasses.replace(loader, dropped={"text_encoder": {layer}}).model("text_encoder").state_dict()
    del whole[f"{layer}.weight"]
    assert names and f"{layer}.weight" not in names
    torch.testing.assert_close(part, whole, rtol=0, atol=0)
