"""The workers' side of `tests.support.steering`. It wraps the public stages, so the product needs no test hooks."""

import math
import os
import threading
import weakref
from pathlib import Path
from unittest import mock

import msgspec
import torch
import zmq

from calotype.loader.weights import Weights
from calotype.runner import DiffusionModelRunner, collective
from calotype.runner.kv_pool import KVPool
from tests.support import eventually
from tests.support.steering import LOG, Call, Order, Terms


class SteeredRunner(DiffusionModelRunner):
    generate_is_reentrant = True

    def __init__(self, od_config, rank, store_path):
        super().__init__(od_config, rank, store_path)
        self._own_rank = rank
        self._folder = Path(od_config.profile_dir)
        self._ballast = weakref.WeakSet()
        self._device_is_spoilt = False
        self._message_sizes = []
        self._constant_calls = None

    # Stages.

    def load_model(self, checkpoint, announce):
        self._reach("load")
        loaded = super().load_model(checkpoint, announce)
        if self.kv_pool is not None:
            self.kv_pool.remove = self._free_pages
        for name, module in self.family.named_modules():
            if name.endswith("vae.decoder"):
                module.register_forward_pre_hook(lambda *arguments: self._reach("decoder"))
        return loaded

    def encode(self, state, inputs):
        self._reach("encode", [state])
        encoded = super().encode(state, inputs)
        self._reach("encoded", [state], encoded=sorted(encoded))
        return encoded

    def forward(self, states):
        self._reach("step", states)
        return super().forward(states)

    def decode(self, state):
        self._reach("decode", [state])
        decoded = super().decode(state)
        self._reach("decoded", [state])
        return decoded

    def generate(self, states, inputs, on_step):
        def after_step(done, total):
            on_step(done, total)
            self._reach("step", states)

        return super().generate(states, inputs, after_step)

    def read_pages(self, pool, pages):
        self._reach("read_pages", pages=len(pages))
        return super().read_pages(pool, pages)

    def _free_pages(self, request_ids):
        self._reach("free_pages")
        KVPool.remove(self.kv_pool, request_ids)

    @collective
    def _wake_up(self):
        pool = super()._wake_up()
        self._reach("woken")
        return pool

    @collective
    def _check_weights(self, update):
        verdict = super()._check_weights(update)
        self._reach("checked")
        return verdict

    @collective
    def _update_weights(self, update):
        load_slice = Weights.load_slice

        def steered(weights, piece):
            load_slice(weights, piece)
            self._reach("rewritten")

        with mock.patch.object(Weights, "load_slice", steered):
            super()._update_weights(update)

    def check_device(self):
        if self._device_is_spoilt:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    # Logging and obeying.

    def _reach(self, stage, states=(), **details):
        call = Call(
            stage,
            self._own_rank,
            prompts=[state.prompt for state in states],
            chunks=[state.chunk_index for state in states],
            qualities=[state.sampling.quality for state in states],
            stored=[state.stored.get(0) for state in states],
            **details,
        )
        _append_line(self._folder / LOG, msgspec.json.encode(call))
        for order, action in self._due_orders(call):
            _append_line(order.strikes_file, str(os.getpid()).encode())
            self._obey(order, action, stage, states)

    def _due_orders(self, call):
        """Count the call for every order that it matches, before any of them can raise."""
        due = []
        for path in self._folder.glob("*.order"):
            try:
                terms = msgspec.json.decode(path.read_bytes(), type=Terms)
            except FileNotFoundError:  # it has just been withdrawn
                continue
            if terms.match(call):
                order = Order(path)
                turn = _append_line(order.matches_file, b"")  # an empty line is one byte
                if terms.cover(turn):
                    due.append((order, terms.action))
        return due

    def _obey(self, order, action, stage, states):
        match action:
            case "wait":
                eventually(lambda: not order.path.exists(), math.inf)
            case "raise":
                raise RuntimeError(f"injected fault in {stage}")
            case "raise surrogate":
                raise RuntimeError("injected fault in the file \udcff")
            case "run out of memory":
                ballast = torch.ones(1024)
                self._ballast.add(ballast)
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")
            case "exit":
                self.die()
            case "hang":
                threading.Event().wait()
            case "spoil the device":
                self._device_is_spoilt = True
                self.check_device()
            case "spoil the latents":
                states[0].latents = states[0].latents * torch.inf

    # Looking inside a worker.

    @collective
    def held(self):
        """The requests that this rank has state for, and the tensors that failed stages still keep alive."""
        return {"states": len(self.states), "ballast": len(self._ballast)}

    @collective
    def count_constant_work(self):
        """How often, since the first call, a layer has run whose result depends on neither the seed nor the step."""
        if self._constant_calls is None:
            self._constant_calls = []
            family = self.native
            parts = [part for name, part in family.named_children() if "_encoder" in name]
            parts += [family.autoencoder.vae.encoder, *(family[name].precomputing for name in family.transformers)]
            for layer in (layer for part in parts for layer in part.modules()):
                layer.register_forward_pre_hook(lambda *_: self._constant_calls.append(1))
        return len(self._constant_calls)

    @collective
    def precomputing_bytes(self):
        return sum(tensor.nbytes for tensor in self.native["transformer"].precomputing.state_dict().values())

    @collective
    def has_pool(self):
        return self.kv_backend.pool is not None

    @collective
    def describe_state(self, request_id):
        if request_id not in self.states:
            return None
        names = ("do_true_cfg", "img_shapes", "txt_seq_lens", "negative_txt_seq_lens", "negative_prompt_embeds_mask")
        return {name: getattr(self.states[request_id], name) for name in names}

    @collective
    def compiled_graphs(self):
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]

    @collective
    def watch_messages(self):
        """From now on, record the size of every message that passes this worker's socket."""
        send = zmq.Socket.send
        receive = zmq.Socket.recv

        def note(data):
            self._message_sizes.append(len(data))
            return data

        zmq.Socket.send = lambda socket, data: send(socket, note(data))
        zmq.Socket.recv = lambda socket: note(receive(socket))

    @collective
    def take_sizes(self):
        sizes = self._message_sizes
        self._message_sizes = []
        return sizes

    # For the tests of collective calls themselves.

    @collective
    def echo(self, value):
        self._reach("echo", value=value)
        return value

    @collective
    def echo_unlogged(self, value):
        return value

    @collective
    def forget_loras(self):
        self.family.lora_cache.clear()

    @collective
    def explode(self):
        raise KeyError("boom")

    @collective
    def die(self):
        os._exit(7)

    @collective
    def unsendable(self):
        return object()

    def unmarked(self):
        return "reached"


class MeasuringRunner(SteeredRunner):
    """Sizes its pool as on a GPU, with room for exactly 100 more pages."""

    def load_model(self, checkpoint, announce):
        loaded = super().load_model(checkpoint, announce)
        loaded.default_pages = None
        return loaded

    def spare_bytes(self):
        return 100 * self.kv_backend.page_bytes()


class OverdrawnRunner(MeasuringRunner):
    """Its model alone takes more than `gpu_memory_utilization` allows."""

    def spare_bytes(self):
        return -(2**30)


def _append_line(path, line):
    """Returns the size of the file up to the end of that line, even if other workers append at the same time."""
    with path.open("ab", buffering=0) as file:
        file.write(line + b"\n")
        return file.tell()
