import asyncio
import os
import threading

from calotype.ipc.threads import ThreadsBySize


def test_small_work_passes_large_work_of_which_two_run_at_once_and_the_cancelled_never():
    begun = []
    go_on = threading.Event()

    def large():
        begun.append(None)
        go_on.wait(60)

    async def main():
        threads = ThreadsBySize("test")
        slow = [asyncio.create_task(threads.run(2**27, large)) for _ in range(20)]
        while len(begun) < 2:
            await asyncio.sleep(0.01)
        for size in (0, 2**20, 2**25):
            assert await asyncio.wait_for(threads.run(size, lambda: len(begun)), 30) == 2
        for task in slow[3:]:
            task.cancel()
        await asyncio.sleep(0.01)
        go_on.set()
        await threads.run(2**27, lambda: None)
        await asyncio.gather(*slow[:3])

    asyncio.run(main())
    assert len(begun) == 3


def test_only_the_largest_work_yields_the_cores():
    async def main():
        threads = ThreadsBySize("test")
        return [await threads.run(size, lambda: os.nice(0)) for size in (2**27, 2**25, 0)]

    usual = os.nice(0)
    assert asyncio.run(main()) == [min(usual + 5, 19), usual, usual]
    assert os.nice(0) == usual
