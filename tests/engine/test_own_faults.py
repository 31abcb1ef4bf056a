"""A fault in the engine process's own code reaches whoever waits for it."""

import asyncio
from concurrent.futures import CancelledError
from pathlib import Path

import pytest

import calotype
from calotype.engine import DiffusionEngine
from tests.support import LONG, PATIENCE, SMALL, assert_serves, eventually


def fail(*arguments):
    raise RuntimeError("injected fault")


class FaultyEngine(DiffusionEngine):
    num_active = property(fail)  # which a drain reads
    abort = fail

    def async_add_req_and_stream_response(self, request):
        if request.prompt == "doomed":
            raise StopIteration
        if request.prompt == "fatal":
            self._core._outputs.finish = fail  # which the loop and its shutdown both call
        return super().async_add_req_and_stream_response(request)

    def stats(self):
        return {"unsendable": object()}

    def sleep(self):
        raise StopIteration

    def wake_up(self):
        raise CancelledError


def use_faulty_engine(model, use):
    async def run():
        async with asyncio.timeout(PATIENCE):
            async with calotype.AsyncClient(model, device="cpu", engine_backend=FaultyEngine) as client:
                await use(client)

    asyncio.run(run())


def test_a_fault_in_a_call_fails_it_alone_and_one_in_a_drain_ends_the_engine(qwen, private_tmp, capfd):
    async def use(client):
        with pytest.raises(TypeError, match="type object"):
            await client.stats()
        with pytest.raises(RuntimeError, match="unexpected StopIteration"):
            await client.sleep()
        with pytest.raises(RuntimeError, match="unexpected CancelledError"):
            await client.wake_up()
        with pytest.raises(RuntimeError, match="unexpected StopIteration"):
            await client.generate("doomed", **SMALL)

        with calotype.Client.connect(client.address) as joined:
            job = joined.submit("aborted", **LONG)
            job.abort()
            with pytest.raises(calotype.EngineDeadError, match="injected fault"):
                job.result(PATIENCE)
        assert "in fail" in capfd.readouterr().err

        with calotype.Client.connect(client.address) as joined:
            assert len(joined.generate("a fox", **SMALL).images) == 1
            with pytest.raises(calotype.EngineDeadError, match="RuntimeError: injected fault"):
                await client.drain()
            assert "RuntimeError: injected fault" in joined.wait_closed()
        assert "in fail" in capfd.readouterr().err

    use_faulty_engine(qwen, use)
    assert private_tmp.remains() == []


@pytest.mark.full
def test_a_fault_that_strikes_again_in_the_shutdown_leaves_nobody_waiting(qwen, private_tmp):
    async def use(client):
        with pytest.raises(calotype.EngineDeadError, match="RuntimeError: injected fault"):
            await client.generate("fatal", **SMALL)

    use_faulty_engine(qwen, use)
    assert private_tmp.remains() == []


@pytest.mark.full
def test_a_socket_comes_back_after_its_folder_could_not_be_searched(qwen, tmp_path):
    public = tmp_path / "public" / "socket"
    with calotype.Client(qwen, device="cpu", socket_path=str(public)) as client:
        public.parent.rename(tmp_path / "gone")
        public.parent.symlink_to("x" * 300)  # unlike a lack of permission, too long a name stops root too
        private = Path(client._connection.address)
        private.unlink()
        eventually(private.exists)  # so the engine has looked at both
        client.stats()

        public.parent.unlink()
        eventually(public.exists)
        with calotype.Client.connect(client.address) as joined:
            assert_serves(joined, qwen)
