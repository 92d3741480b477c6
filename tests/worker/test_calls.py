"""A call ends when its work does, whatever it returned. These count the work, and time nothing."""

import asyncio
import concurrent.futures
import inspect
import io
import itertools
import operator
import time
from multiprocessing.pool import ThreadPool
from unittest import mock

import pytest

from pytest_ortperf.worker import messages, promises
from pytest_ortperf.worker.calls import Benchmarked, Calls
from pytest_ortperf.worker.promises import Runner
from pytest_ortperf.worker.traffic import gaps_ns


def benchmark(target, *requests, longest_s=60, **details):
    """The replies to a first call and to the requests, and what the test gets back."""
    runner = Runner()
    replies = []
    calls = Calls(Benchmarked(target, (), {}, **details), runner, lambda: None, longest_s)

    async def take_turns():
        replies.append(await calls.first(messages.FirstCalls()))
        for request in requests:
            answer = calls.time if isinstance(request, messages.TimeCalls) else calls.serve
            replies.append(await answer(request))
        return await calls.for_the_test()

    return replies, runner.run(take_turns())


@pytest.fixture(autouse=True)
def no_loop_is_left():
    yield
    asyncio.set_event_loop(None)


def promising(done):
    def work():
        done.append(1)
        return 7

    async def coroutine():
        await asyncio.sleep(0)
        return work()

    def generator():
        yield 6
        yield work()

    async def async_generator():
        yield 6
        yield await coroutine()

    async def returns_a_stream():
        return async_generator()

    class Lazy(concurrent.futures.Future):
        def result(self, timeout=None):
            return work()

    async def listed(stream):
        return [item async for item in stream][-1]

    async def unwrapped(value):
        return await listed(await value)

    return {
        "coroutine": (coroutine, asyncio.run),
        "generator": (generator, lambda got: list(got)[-1]),
        "async generator": (async_generator, lambda got: asyncio.run(listed(got))),
        "coroutine of a stream": (returns_a_stream, lambda got: asyncio.run(unwrapped(got))),
        "future": (Lazy, lambda got: got.result()),
        "list of futures": (lambda: [Lazy()], lambda got: got[0].result()),
        "generator of futures": (lambda: (Lazy() for _ in "x"), lambda got: next(got).result()),
        "map": (lambda: map(operator.call, [work]), next),
    }


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("kind", promising([]))
def test_the_work_is_done_in_every_call_and_the_test_gets_the_same_kind_of_thing(kind, once):
    done = []
    target, use = promising(done)[kind]
    counts = []
    requests = [] if once else [messages.TimeCalls(3)]
    _, got = benchmark(target, *requests, teardown=lambda: counts.append(len(done)), is_called_once=once)
    assert counts[:4] == ([1] if once else [1, 2, 3, 4])
    assert use(got) == 7


def test_a_pool_s_result_is_waited_for():
    with ThreadPool(1) as pool:
        results = []

        def submit():
            results.append(pool.apply_async(time.sleep, [0.02]))
            return results[-1]

        benchmark(submit)
        assert results[0].ready()


@pytest.mark.parametrize("value", [io.StringIO("a\nb"), iter([1, 2]), mock.MagicMock(), (1, [2]), []], ids=type)
def test_other_values_are_left_alone(value):
    assert not promises.is_a_promise(value)


def test_a_stream_gives_its_items_and_the_time_to_the_first():
    (first, turn), _ = benchmark(lambda: (item for item in range(1000)), messages.TimeCalls(2))
    assert (first.items, turn.items) == ([1000], [1000, 1000])
    assert all(0 < early < whole for early, whole in zip(turn.first_items_ns, turn.times_ns, strict=True))


@pytest.mark.parametrize(("longest_s", "advice"), [(60, r"islice\.$"), (0, "raise --ort-timeout")])
def test_an_endless_generator_is_refused(longest_s, advice):
    with pytest.raises(promises.EndlessStream, match=advice):
        benchmark(itertools.count, longest_s=longest_s)


def test_async_setup_and_teardown_are_awaited_around_each_call():
    log = []

    async def setup():
        log.append("setup")
        return (len(log),), {}

    async def teardown(number):
        log.append(f"teardown {number}")

    benchmark(log.append, messages.TimeCalls(1), setup=setup, teardown=teardown)
    assert log == ["setup", 1, "teardown 1", "setup", 4, "teardown 4"]


@pytest.mark.parametrize("awaits", [True, False])
def test_in_an_async_test_calls_run_on_its_own_loop_beside_its_tasks(awaits):
    async def test():
        queue, loops = asyncio.Queue(), set()

        async def server():
            while True:
                (await queue.get()).set_result(7)

        async def call():
            loops.add(asyncio.get_running_loop())
            answer = asyncio.get_running_loop().create_future()
            queue.put_nowait(answer)
            return await answer

        serving = asyncio.create_task(server())
        replies, got = benchmark(call, messages.TimeCalls(3))
        assert len(replies) == 2 and inspect.iscoroutine(got)
        if awaits:
            assert await got == 7
        else:
            got.close()
        assert loops == {asyncio.get_running_loop()} and await call() == 7
        serving.cancel()

    asyncio.run(test())


def arriving(per_s=400.0, start=0, until=40, call_ns=1e5, most_at_once=32):
    return messages.Arrive(per_s, 1, 40, start, until, call_ns, most_at_once, [])


def test_a_schedule_is_seeded_has_its_rate_and_can_be_taken_up_again():
    whole = list(itertools.islice(gaps_ns(arriving()), 60))
    assert sum(whole[:40]) == pytest.approx(1e8) and max(whole) > 5 * min(whole)
    assert list(itertools.islice(gaps_ns(arriving(start=25)), 35)) == whole[25:]


@pytest.mark.parametrize("is_async", [True, False])
def test_a_stall_counts_against_every_call_that_waited_for_it(is_async):
    numbers = itertools.count()

    def call():
        if next(numbers) == 5:
            time.sleep(0.3)

    async def as_a_task():
        call()

    (_, arrived), got = benchmark(as_a_task if is_async else call, arriving(most_at_once=1))
    assert (asyncio.run(got) if is_async else got) is None
    assert arrived.kept_up and sum(ns > 1e8 for ns in arrived.times_ns) >= 30


def test_a_queue_that_only_grows_is_given_up_with_the_rate_that_was_served(monkeypatch):
    monkeypatch.setattr("pytest_ortperf.worker.traffic._LONGEST_NS", 2e8)
    (_, arrived), _ = benchmark(lambda: time.sleep(0.02), arriving(most_at_once=1))
    assert not arrived.kept_up and 5 < arrived.served_per_s <= 50


def test_an_error_under_load_is_the_test_s_own():
    numbers = itertools.count()
    with pytest.raises(ZeroDivisionError):
        benchmark(lambda: 1 / (5 - next(numbers)), arriving())
