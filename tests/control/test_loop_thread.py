import asyncio
import signal
import threading
import time

import pytest

from moot.control.loop_thread import LoopThread
from moot.scaffolding import NativeGenerationController, ScaffoldingLlm
from tests.control.scripted import ScriptedWorker


class Work:
    """Runs until it is cancelled."""

    def __init__(self):
        self.started, self.cancelled = threading.Event(), threading.Event()
        self.thread = LoopThread(self)

    async def run(self):
        self.started.set()
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise


@pytest.fixture
def work():
    previous, work = signal.signal(signal.SIGINT, signal.default_int_handler), Work()
    yield work
    work.thread.close()
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_while_a_job_starts_cancels_it(work, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        work.thread._loop.call_soon_threadsafe(*arguments)
        work.started.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(work.thread._loop, "call_soon_threadsafe", interrupted)
    with pytest.raises(KeyboardInterrupt):
        work.thread.start(work.run())
    assert work.cancelled.wait(20)


def test_ctrl_c_that_reaches_another_thread_ends_the_wait(work):
    def interrupt():
        time.sleep(0.1)
        signal.raise_signal(signal.SIGINT)

    job = work.thread.start(work.run())
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        job.wait()
    assert work.cancelled.is_set()


def test_ctrl_c_that_reaches_another_thread_ends_a_scaffolding_call(work):
    worker = ScriptedWorker()

    def interrupt():
        while not worker.running:
            time.sleep(0.01)
        time.sleep(0.1)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    with ScaffoldingLlm(NativeGenerationController(), {"generation": worker}) as llm:
        rescue = threading.Timer(20, llm.shutdown)
        rescue.start()
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate("hang")
        assert not llm._shut_down
        rescue.cancel()
