"""A runner that lets tests see and steer the stages. Nothing here is part of the product."""

import time

import zmq

from calotype.runner import DiffusionModelRunner, collective

WATCHED = "tests.support.runners.WatchedRunner"


class WatchedRunner(DiffusionModelRunner):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.log = []
        self.delays = {}
        self.failing = {}
        self.sizes = []
        self.starving = None

    def _enter(self, stage, states):
        time.sleep(self.delays.get(stage, 0))
        if any(self.failing.get(state.prompt) == stage for state in states):
            raise RuntimeError(f"{stage} was told to fail")

    def encode(self, state, inputs):
        self._enter("encode", [state])
        encoded, self.quality = super().encode(state, inputs), state.sampling.quality
        self.log.append(["encode", state.prompt, sorted(encoded)])
        return encoded

    def forward(self, states):
        self._enter("forward", states)
        if self.starving and states[0].prompt == self.starving and self.kv_backend.kv_cache_config.num_blocks > 1:
            raise MemoryError
        self.log.append(["forward", [state.prompt for state in states], [state.stored[0] for state in states]])
        return super().forward(states)

    def decode(self, state):
        self._enter("decode", [state])
        return super().decode(state)

    def read_pages(self, pool, pages):
        self.log.append(["read_pages", len(pages)])
        self._enter("read_pages", [])
        return super().read_pages(pool, pages)

    @collective
    def take_log(self):
        log, self.log = self.log, []
        return log

    @collective
    def watch_messages(self):
        """From now on, record the size of every message that passes this worker's socket."""
        send, receive = zmq.Socket.send, zmq.Socket.recv

        def note(data):
            self.sizes.append(len(data))
            return data

        zmq.Socket.send = lambda socket, data: send(socket, note(data))
        zmq.Socket.recv = lambda socket: note(receive(socket))

    @collective
    def take_sizes(self):
        sizes, self.sizes = self.sizes, []
        return sizes

    @collective
    def compiled_graphs(self):
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]

    @collective
    def describe_state(self, request_id):
        names = ("do_true_cfg", "img_shapes", "txt_seq_lens", "negative_txt_seq_lens", "negative_prompt_embeds_mask")
        return {name: getattr(self.states[request_id], name) for name in names} if request_id in self.states else None

    @collective
    def last_quality(self):
        return self.quality

    @collective
    def peek_log(self):
        return self.log

    @collective
    def delay(self, stage, seconds, rank=None):
        if rank in (None, self.rank):
            self.delays[stage] = seconds

    @collective
    def fail(self, prompt, stage, rank=None):
        if rank in (None, self.rank):
            self.failing[prompt] = stage

    @collective
    def starve(self, prompt):
        """Its forwards run out of memory until the pool has shrunk."""
        self.starving = prompt

    @collective
    def echo(self, value, seconds=0):
        time.sleep(seconds)
        self.log.append(["echo", value])
        return value

    @collective
    def explode(self):
        raise KeyError("boom")

    @collective
    def unsendable(self):
        return object()

    def unmarked(self):
        return "reached"


class MeasuringRunner(WatchedRunner):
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
