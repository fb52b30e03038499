"""From `EngineClient.submit`, over the real socket, to what rank 0 gets."""

import asyncio

import msgspec
import pytest
from msgspec.structs import replace

from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.errors import ApiError
from lockstep.ranks.leader.channel import FrontendChannel
from lockstep.ranks.leader.protocol import EngineReady, Started, StepUpdate
from lockstep.scheduler.config import SchedulerStats
from lockstep.scheduler.request import Request, SamplingParams


def choices(name, prompt, count, sampling=None):
    sampling = sampling or SamplingParams()
    return [Request(f"{name}{n}", prompt, sampling=replace(sampling, seed=n)) for n in range(count)]


def connected(test, **limits):
    async def main():
        client = EngineClient()
        client.connect(channel.address)
        client.note_ready()
        client.limits = EngineReady(max_batch_size=4, max_queue_size=64, **limits)
        await test(client, channel)

    channel = FrontendChannel()
    try:
        asyncio.run(asyncio.wait_for(main(), 30))
    finally:
        channel.unlink()


def status_of(client, requests):
    with pytest.raises(ApiError) as caught:
        client.submit(requests)
    return caught.value.status


def test_what_choices_share_travels_once_and_arrives_shared():
    async def test(client, channel):
        sampling = SamplingParams(allowed_token_ids=[2] * 9000, grammar="x" * 9000)
        sent = choices("a", [1] * 9000, 30, sampling) + choices("b", [3] * 9000, 30, sampling)
        client.submit(sent)
        (message,) = await asyncio.to_thread(channel.receive, 10)
        assert len(msgspec.msgpack.encode(message)) < 4 * 9000 + 60 * 500
        arrived = message.unpack()
        assert arrived == sent
        assert len({id(request.prompt) for request in arrived}) == 2
        assert len({id(request.sampling.allowed_token_ids) for request in arrived}) == 1
        assert len({id(request.sampling.grammar) for request in arrived}) == 1

    connected(test)


def test_what_the_queue_cannot_take_is_refused_without_being_sent():
    async def test(client, channel):
        client.submit(choices("a", [1] * 60, 3))
        assert status_of(client, choices("b", [1] * 60, 1)) == 429
        assert status_of(client, choices("b", [1] * 60, 1) + choices("c", [1] * 60, 1)) == 400
        assert len(await asyncio.to_thread(channel.receive, 10)) == 1

        client.abort("a0")
        receiving = asyncio.create_task(client.link.receive_forever())
        channel.send(Started(["a1", "a2"], 0.0))
        channel.send(StepUpdate([], SchedulerStats(steps=1), {}))
        while not client.stats.steps:
            await asyncio.sleep(0.001)
        receiving.cancel()
        client.submit(choices("b", [1] * 100, 1))

    connected(test, max_queue_tokens=100)


def test_requests_of_many_choices_leave_places_for_those_of_one():
    async def test(client, channel):
        client.submit(choices("a", [1], 64))
        assert status_of(client, choices("b", [1], 2)) == 429
        for name in "cdef":
            client.submit(choices(name, [1], 1))
        assert status_of(client, choices("g", [1], 1)) == 429

    connected(test)
