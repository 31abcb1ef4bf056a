"""Malformed and truncated envelopes, to the decoders and to a running engine."""

import contextlib
import dataclasses
import os

import msgspec
import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from calotype.config import DiffusionConfig
from calotype.handle import MemfdAddress, TensorHandle
from calotype.ipc import export
from calotype.ipc import messages as m
from calotype.ipc.sockets import connect_dealer
from calotype.outputs import BatchRunnerOutput, DiffusionOutput, Media, RequestOutput, RunnerOutput
from calotype.request import DiffusionRequest
from calotype.scheduler_output import CachedRequestData, DiffusionSchedulerOutput, NewRequestData
from tests.support import PATIENCE, SMALL

HANDLE = TensorHandle("key", "picture", "uint8", (2, 2, 3), MemfdAddress(1, 2, 3))
MEDIA = Media("images", "np", HANDLE)
CYCLE = DiffusionSchedulerOutput(
    3, [NewRequestData("id", DiffusionRequest("id", "a fox"))], CachedRequestData(["old"]), {"done"}, 2, 0
)
SAMPLES = {
    m.FromClient: [
        m.Hello(1),
        m.Submit(1, "id", "a fox", {"seed": 1}, {"image": [HANDLE]}, True),
        m.Abort("id"),
        m.Rpc(2, "ping", [1], {"a": 2}, 1.5, 0),
        m.Control(3, "stats"),
        m.CheckRoom(4, 2**20, 1),
        m.Release(["key"]),
    ],
    m.ToClient: [m.Output(RequestOutput("id", True, media=MEDIA)), m.Failure("GenerationError", "why", "id")],
    m.ToWorker: [m.Start(DiffusionConfig("model"), "path", "runner", 0, "store", HANDLE, m.Mode()), m.Step(CYCLE)],
    m.FromWorker: [m.StepDone(3, BatchRunnerOutput([RunnerOutput("id", 1, True, DiffusionOutput(media=MEDIA))]))],
}
RECEIVERS = pytest.mark.parametrize("receiver", SAMPLES, ids=["engine", "client", "worker", "busy loop"])

values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=8) | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=6,
)


@st.composite
def malformed(draw, receiver):
    """An envelope that is wrong by construction."""
    data = m.encode(draw(st.sampled_from(SAMPLES[receiver])))
    version, body = msgspec.msgpack.decode(data)
    pack, required = msgspec.msgpack.encode, list(body)[1]
    foreign = m.Step(CYCLE) if receiver != m.ToWorker else m.Abort("id")
    return draw(
        st.one_of(
            st.integers(0, len(data) - 1).map(lambda length: data[:length]),
            st.binary(min_size=1).map(lambda tail: data + tail),
            st.binary(max_size=8),  # too short to name a type
            values.filter(lambda other: other != version).map(lambda other: pack([other, body])),
            values.map(lambda other: pack([version, other])),
            values.map(lambda other: pack([version, body | {"type": [other]}])),
            values.map(lambda other: pack([version, body | {"no such field": other}])),
            st.floats().map(lambda other: pack([version, body | {required: other}])),
            st.just(pack([version, {name: value for name, value in body.items() if name != required}])),
            st.just(m.encode(foreign)),
            st.just(b"\x92\x01" + b"\x91" * 100_000 + b"\xc0"),  # nested without end
            st.just(b"\x92\x01\xdd\xff\xff\xff\xff"),  # announces four billion items
        )
    )


@RECEIVERS
def test_the_samples_are_sound(receiver):
    for message in SAMPLES[receiver]:
        assert m.Decoder(receiver)(m.encode(message)) == message


@RECEIVERS
@given(st.data())
def test_the_decoder_refuses_a_malformed_envelope(receiver, data):
    with pytest.raises(m.ProtocolError):
        m.Decoder(receiver)(data.draw(malformed(receiver)))


@RECEIVERS
@given(st.data())
def test_a_changed_byte_gives_a_message_of_the_receiver_or_a_refusal(receiver, data):
    envelope = bytearray(m.encode(data.draw(st.sampled_from(SAMPLES[receiver]))))
    envelope[data.draw(st.integers(0, len(envelope) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(m.ProtocolError):
        assert isinstance(m.Decoder(receiver)(bytes(envelope)), receiver)


class Peer:
    """A client that speaks the protocol by hand."""

    def __init__(self, socket):
        self.socket = socket

    def receive(self):
        assert self.socket.poll(PATIENCE * 1000)
        return m.Decoder(m.ToClient)(self.socket.recv())

    def ask(self, *frames):
        self.socket.send_multipart([m.encode(frame) if isinstance(frame, m.Message) else frame for frame in frames])
        return self.receive()

    def greet(self):
        assert isinstance(self.ask(m.Hello(os.getpid())), m.Hello)
        assert isinstance(self.receive(), m.Welcome)

    def assert_refused(self, *frames):
        answer = self.ask(*frames)
        assert isinstance(answer, m.Failure) and answer.error_type == "ProtocolError"


@pytest.fixture
def peer(calm):
    with zmq.Context() as context, connect_dealer(context, calm.address) as socket:
        yield Peer(socket)
        socket.send(m.encode(m.Shutdown()))
        socket.close(linger=1000)


def test_an_engine_refuses_each_malformed_envelope_and_serves_on(peer):
    @settings(max_examples=200)
    @given(malformed(m.FromClient))
    def refuses(envelope):
        peer.assert_refused(envelope)

    refuses()
    peer.greet()
    refuses()
    assert peer.ask(m.Rpc(1, "ping")).value == [0]


def test_an_engine_refuses_sound_messages_out_of_order(peer):
    peer.assert_refused(m.Control(1, "stats"))
    peer.greet()
    peer.assert_refused(m.Hello(os.getpid()))
    peer.assert_refused(m.Control(1, "stats"), b"a second frame")


def test_an_engine_answers_any_arguments_in_a_sound_envelope(peer, calm):
    peer.greet()
    names = st.sampled_from([*calm.info.arguments, "step_index", "extra_args", ""])
    calls = iter(range(10**6))

    @given(st.dictionaries(names, values, min_size=1, max_size=2))
    def answers(arguments):
        call = next(calls)
        answer = peer.ask(m.Submit(call, f"id-{call}", "a fox", SMALL | arguments))
        if answer.error is None:
            answer = peer.ask(m.Abort(f"id-{call}"))
        if isinstance(answer, m.Output):
            peer.socket.send(m.encode(m.Release([answer.output.media.data.key])))
        else:
            assert answer.error_type in ("InvalidRequestError", "DiffusionRequestAbortedError"), answer

    answers()


def test_an_engine_refuses_handles_that_are_stale_or_lie(peer, tmp_path):
    peer.greet()
    honest = dataclasses.replace(kept := export(np.zeros((64, 64, 3), np.uint8)), kind="picture")
    with (tmp_path / "file").open("wb+") as file:
        file.truncate(kept.nbytes)
        ordinary_file = MemfdAddress(os.getpid(), file.fileno(), os.fstat(file.fileno()).st_ino)
        lies = [
            {"shape": (640, 64, 3)},
            {"shape": (64 * 64 * 3,)},
            {"memfd": dataclasses.replace(honest.memfd, inode=0)},
            {"memfd": dataclasses.replace(honest.memfd, fd=-1)},
            {"memfd": ordinary_file},
        ]
        for call, lie in enumerate(lies):
            inputs = {"image": dataclasses.replace(honest, **lie)}
            answer = peer.ask(m.Submit(call, f"id-{call}", "a fox", SMALL | {"output_resolution": 64}, inputs))
            assert answer.error_type == "InvalidRequestError"


def test_an_oversized_message_costs_its_sender_the_connection(peer, calm):
    monitor = peer.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    with monitor:
        peer.socket.send(bytes(calm.info.config.max_message_bytes + 1))
        assert monitor.poll(PATIENCE * 1000)
        peer.socket.disable_monitor()
