"""A fault in the engine process's own code reaches whoever waits for it."""

import asyncio
from pathlib import Path

import pytest

import calotype
from calotype.engine import DiffusionEngine
from tests.support import PATIENCE, assert_serves, eventually


class FaultyEngine(DiffusionEngine):
    def stats(self):
        return {"unsendable": object()}

    @property
    def num_active(self):
        raise RuntimeError("injected fault")


def test_a_fault_in_one_answer_fails_that_call_and_any_other_ends_the_engine(qwen, private_tmp, capfd):
    async def use():
        async with calotype.AsyncClient(qwen, device="cpu", engine_backend=f"{__name__}.FaultyEngine") as client:
            with calotype.Client.connect(client.address) as joined:
                with pytest.raises(TypeError, match="type object"):
                    await asyncio.wait_for(client.stats(), PATIENCE)
                assert_serves(joined, qwen)

                with pytest.raises(calotype.EngineDeadError, match="RuntimeError: injected fault"):
                    await asyncio.wait_for(client.drain(), PATIENCE)
                assert "RuntimeError: injected fault" in joined.wait_closed()

    asyncio.run(use())
    assert "in num_active" in capfd.readouterr().err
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
