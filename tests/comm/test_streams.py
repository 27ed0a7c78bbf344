"""The order that a `Flight` puts on streams. Stand-ins note it, so this needs no GPU."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
from support import paddle
from support.internals import streams

START = ["side waits for caller", "work on side", "side records"]


class Place:
    def get_device_id(self):
        return 0


class Stream:
    def __init__(self, name, log):
        self.name, self.log, self.stream_base = name, log, SimpleNamespace(cuda_stream=name)

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def record_event(self):
        self.log.append(f"{self.name} records")
        return self

    wait_event = wait_stream


class Device:
    """In place of `paddle.device`."""

    def __init__(self):
        self.log = []
        self.current = Stream("caller", self.log)

    def Stream(self, place, priority):
        return Stream("side", self.log)

    def current_stream(self, place):
        return self.current

    def stream_guard(self, stream):
        return mock.patch.object(self, "current", stream)

    def work(self):
        self.log.append(f"work on {self.current.name}")
        return 7


@pytest.fixture
def fake():
    device = Device()
    with (
        mock.patch.object(streams, "paddle", SimpleNamespace(CUDAPlace=Place, device=device)),
        mock.patch.object(streams, "leave_room_for_transfers"),
        mock.patch.dict(streams._sides, clear=True),
    ):
        yield device


@contextlib.contextmanager
def flag(name, value):
    before = paddle.get_flags(name)
    paddle.set_flags({name: value})
    try:
        yield
    finally:
        paddle.set_flags(before)


def test_the_caller_waits_only_when_it_lands(fake):
    flight = streams.Flight(fake.work, Place())
    assert fake.log == START
    assert flight.land() == 7
    assert set(fake.log[len(START) :]) == {"caller waits for side"}


def test_the_caller_waits_for_one_that_is_dropped(fake):
    streams.Flight(fake.work, Place())
    assert fake.log == [*START, "caller waits for side"]


def test_the_caller_waits_for_one_that_raises(fake):
    with pytest.raises(ZeroDivisionError):
        streams.Flight(lambda: fake.work() / 0, Place())
    assert fake.log == [*START[:2], "caller waits for side"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FLAGS_allocator_strategy", "naive_best_fit"),
        ("FLAGS_allocator_strategy", "thread_local"),
        ("FLAGS_use_stream_safe_cuda_allocator", False),
    ],
)
def test_with_one_pool_of_memory_it_runs_in_line(fake, name, value):
    with flag(name, value):
        assert streams.Flight(fake.work, Place()).land() == 7
    assert fake.log == ["work on caller"]
