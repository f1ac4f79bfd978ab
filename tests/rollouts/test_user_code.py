import asyncio
import functools
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from rollpool import RollpoolError
from rollpool.client.rollouts import user_executor
from rollpool.client.rollouts.failures import GroupFailure
from rollpool.client.rollouts.user_code import UserCode
from rollpool.client.rollouts.user_executor import UserExecutor
from tests.support.rollouts import disarm_and_stick
from tests.support.waiting import async_wait_until

LONG_S = 600


async def thread_of_coroutine():
    return threading.get_ident()


@pytest.mark.parametrize(
    "function", [threading.get_ident, thread_of_coroutine, lambda: thread_of_coroutine()]
)
async def test_functions_run_off_the_loop(function):
    thread = await UserCode(1, own_loop=True).call("reward", function, (), LONG_S)
    assert isinstance(thread, int)
    assert thread != threading.get_ident()


async def test_no_more_calls_run_at_once_than_allowed():
    user, release, inside, most = UserCode(3, own_loop=False), threading.Event(), set(), []

    def reward(index):
        inside.add(index)
        most.append(len(inside))
        release.wait()
        inside.remove(index)
        return index

    calls = asyncio.gather(*(user.call("reward", reward, (i,), LONG_S) for i in range(20)))
    await async_wait_until(lambda: len(inside) >= 3)
    release.set()
    assert await calls == [*range(20)]
    assert max(most) == 3


async def test_a_call_that_overruns_fails_and_frees_its_slot():
    user, release = UserCode(1, own_loop=False), threading.Event()
    with pytest.raises(GroupFailure, match="reward timed out"):
        await user.call("reward", release.wait, (), 0.01)
    assert await user.call("reward", abs, (-1,), LONG_S) == 1
    release.set()


@pytest.mark.parametrize("kind", [ValueError, SystemExit, StopIteration, asyncio.CancelledError])
@pytest.mark.parametrize("is_async", [False, True])
async def test_whatever_a_function_raises_fails_only_its_call(kind, is_async):
    def plain():
        raise kind

    async def coroutine():
        plain()

    user = UserCode(1, own_loop=True)
    with pytest.raises(GroupFailure, match="reward raised"):
        await user.call("reward", coroutine if is_async else plain, (), LONG_S)
    assert await user.call("reward", thread_of_coroutine, (), LONG_S)


@pytest.mark.slow
async def test_a_users_process_pool_gets_its_worker_back_from_a_call_that_disarms_alarms():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        call = functools.partial(UserCode(1, False).call, "reward", executor=UserExecutor(pool))
        worker = await call(os.getpid, (), LONG_S)
        with pytest.raises(GroupFailure, match="timed out"):
            await call(disarm_and_stick, (), 0.2)
        assert await call(os.getpid, (), 30) == worker != os.getpid()
        with pytest.raises(BrokenExecutor):  # which ends the batch, and so loses no prompt
            await call(os._exit, (1,), LONG_S)


async def test_an_executor_whose_workers_are_all_stuck_says_so_and_fails_no_other_call(monkeypatch):
    monkeypatch.setattr(user_executor, "LOST_AFTER_S", 0.05)
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        call = functools.partial(UserCode(1, False).call, "reward", executor=UserExecutor(pool))
        try:
            with pytest.raises(GroupFailure, match="timed out"):
                await call(release.wait, (), 0.1)
            with pytest.raises(RollpoolError, match=r"1 workers .* stuck.*reward_processes"):
                await call(abs, (-1,), 0.01)
        finally:
            release.set()


def test_stuck_rewards_do_not_block_the_exit():
    script = f"""
import asyncio, time
from rollpool.client.rollouts.user_code import UserCode

async def blocks():
    time.sleep({LONG_S})

async def main():
    user = UserCode(2, own_loop=True)
    calls = [user.call("reward", f, (), 0.05) for f in (blocks, lambda: time.sleep({LONG_S}))]
    print(*(error.reason for error in await asyncio.gather(*calls, return_exceptions=True)))

asyncio.run(main())
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (0, "reward timed out reward timed out\n"), done.stderr
