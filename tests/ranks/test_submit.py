"""From `EngineClient.submit`, over the real socket, to what rank 0 gets."""

import asyncio

import msgspec
import pytest
import zmq
from msgspec.structs import replace

from lockstep.frontend.engine_client import MAX_BACKLOG_STEPS, EngineClient
from lockstep.frontend.errors import ApiError
from lockstep.frontend.submission import Submission
from lockstep.ranks.leader.channel import FrontendChannel
from lockstep.ranks.leader.protocol import Abort, EngineReady, Started, StepUpdate
from lockstep.scheduler.config import SchedulerStats
from lockstep.scheduler.request import (
    ErrorCode,
    Outputs,
    Request,
    RequestOutput,
    SamplingParams,
    Tenancy,
)

PLAIN = SamplingParams()


def request(name, n=1, prompts=([1],), sampling=PLAIN, key="", weight=1.0, priority=0):
    shared = Request("", [], parent=name, priority=priority, tenancy=Tenancy(key, weight))
    choices = [
        replace(shared, id=f"{name}{at}", prompt=prompt, sampling=replace(sampling, seed=at))
        for at, prompt in enumerate(prompt for prompt in prompts for _ in range(n))
    ]
    return Submission(choices, n)


def connected(test, **limits):
    async def main():
        client = EngineClient()
        client.connect(channel.address)
        client.note_ready()
        client.limits = EngineReady(**{"max_batch_size": 4, "max_queue_size": 64} | limits)
        assert channel._socket.poll(10_000, zmq.POLLOUT)  # The client has connected.
        receiving = asyncio.create_task(client.link.receive_forever())
        await test(client, channel)
        receiving.cancel()

    channel = FrontendChannel()
    try:
        asyncio.run(asyncio.wait_for(main(), 30))
    finally:
        channel.unlink()


async def tell(client, channel, started=(), steps=((),), **stats):
    """Have rank 0 start these choices and run these steps, and wait until the client knows."""
    channel.send(Started(list(started), 0.0))
    for number, outputs in enumerate(steps, client.stats.steps + 1):
        channel.send(StepUpdate(Outputs(list(outputs)), SchedulerStats(steps=number, **stats), {}))
    while client.stats.steps != number:
        await asyncio.sleep(0.001)


def status_of(client, submission):
    with pytest.raises(ApiError) as caught:
        client.submit(submission)
    return caught.value.status


def test_what_choices_share_travels_once_and_arrives_shared():
    async def test(client, channel):
        sampling = SamplingParams(allowed_token_ids=[2] * 9000, grammar="x" * 9000)
        client.submit(sent := request("a", 30, [[1] * 9000, [3] * 9000], sampling))
        (message,) = await asyncio.to_thread(channel.receive, 10)
        assert len(msgspec.msgpack.encode(message)) < 4 * 9000 + 500 + 60 * 10
        arrived = message.unpack()
        assert arrived == sent.requests
        assert len({id(each.prompt) for each in arrived}) == 2
        assert len({id(each.sampling.allowed_token_ids) for each in arrived}) == 1

    connected(test)


def test_what_the_queue_cannot_take_is_refused_without_being_sent():
    async def test(client, channel):
        client.submit(request("a", 3, [[1] * 60]))
        assert status_of(client, request("b", 1, [[1] * 60])) == 429
        assert status_of(client, request("b", 1, [[1] * 60] * 2)) == 400
        assert status_of(client, request("b", 69)) == 400
        assert len(await asyncio.to_thread(channel.receive, 10)) == 1

        client.abort("a0")
        await tell(client, channel, ["a1", "a2"], preempted_tokens=1)
        assert status_of(client, request("b", 1, [[1] * 100])) == 429
        await tell(client, channel)
        client.submit(request("b", 1, [[1] * 100]))

    connected(test, max_queue_tokens=100)


@pytest.mark.parametrize(
    "large",
    [{"allowed_token_ids": [1] * 45}, {"bad_words": [[1, 2]] * 9}, {"grammar": "x" * 450}],
)
def test_large_parameters_count_against_the_queues_limit_once(large):
    async def test(client, channel):
        client.submit(request("a", 3, sampling=SamplingParams(**large)))
        await tell(client, channel, ["a0"])
        assert status_of(client, request("b", 1, [[1] * 5])) == 429
        client.submit(request("b", 1, [[1] * 4]))

    connected(test, max_queue_tokens=50)


def test_requests_of_many_choices_leave_places_for_those_of_one():
    async def test(client, channel):
        client.submit(request("a", 64))
        await tell(client, channel, ["a0"])
        assert status_of(client, request("b", 2)) == 429
        for name in "cdef":
            client.submit(request(name))
        assert status_of(client, request("g")) == 429

    connected(test)


LONG = [[1] * 95]


@pytest.mark.parametrize(
    ("queued", "new", "policy", "shed"),
    [
        ([{"priority": 100}] * 6, {"priority": -100}, "fair", [5]),
        ([{}, {"priority": 2}, {"priority": 1}, {}, {}, {}], {"n": 2}, "priority", [1, 2]),
        ([{}, {"priority": 2}, {}, {}, {}, {}], {"n": 2}, "fair", None),
        ([{"priority": 9}] + [{}] * 5, {}, "fair", None),  # The first has begun.
        ([{"key": "a"}] * 5 + [{"key": "b"}], {"key": "b"}, "fair", [4]),
        ([{"key": "a"}] * 5 + [{"key": "b"}], {"key": "a"}, "fair", None),
        ([{"key": "a", "weight": 3}] * 5 + [{"key": "b"}], {"key": "b"}, "fair", None),
        ([{"key": "a"}] * 6, {"key": "b", "priority": 1}, "fair", None),
        ([{"key": "a"}] * 6, {"key": "b"}, "priority", None),
        ([{}, {"n": 4}, {}], {}, "fair", [1]),
        ([{}, {"prompts": LONG}, {}], {"prompts": [[1] * 9]}, "fair", [1]),
        ([{}, {"prompts": [[1] * 9]}], {"prompts": LONG}, "fair", None),
    ],
)
def test_the_least_important_request_is_shed_from_a_full_queue(queued, new, policy, shed):
    async def test(client, channel):
        earlier = [request(f"r{at}-", **fields) for at, fields in enumerate(queued)]
        for each in earlier:
            client.submit(each)
        await tell(client, channel, ["r0-0"])
        if shed is None:
            assert status_of(client, request("new", **new)) == 429
        else:
            client.submit(request("new", **new))
        assert [at for at, each in enumerate(earlier) if each.backlog] == (shed or [])
        expected = {choice.id for at in shed or () for choice in earlier[at].requests}
        while expected:
            messages = await asyncio.to_thread(channel.receive, 1)
            expected -= {each.request_id for each in messages if isinstance(each, Abort)}
        for at in shed or ():
            ((output, _),) = await earlier[at].read()
            assert output.failure.code is ErrorCode.QUEUE_FULL

    limits = {"max_batch_size": 1, "max_queue_size": 5, "max_queue_tokens": 100}
    connected(test, scheduling_policy=policy, **limits)


def test_a_reader_that_is_behind_gets_each_choices_tokens_joined():
    async def test(client, channel):
        client.submit(submission := request("a", 2))
        steps = [[RequestOutput(name, [token]) for name in ("a0", "a1")] for token in range(4)]
        steps[1][1] = RequestOutput("a1", [1], rewound_to=1)
        await tell(client, channel, steps=steps)
        client.name_weights("new")
        await tell(client, channel, steps=[[RequestOutput("a0", [4])]])
        assert [(output.request_id, output.tokens) for output, _ in await submission.read()] == [
            ("a0", [0, 1, 2, 3]), ("a1", [0]), ("a1", [1]), ("a1", [2, 3]), ("a0", [4]),
        ]  # fmt: skip

    connected(test)


def test_a_reader_that_is_too_far_behind_loses_its_request():
    async def test(client, channel):
        client.submit(submission := request("a"))
        await tell(client, channel, steps=[[RequestOutput("a0", [1])]] * (MAX_BACKLOG_STEPS + 9))
        (tokens, _), (last, _) = await submission.read()
        assert len(tokens.tokens) == MAX_BACKLOG_STEPS
        assert last.failure.code is ErrorCode.CLIENT_TOO_SLOW

    connected(test)
