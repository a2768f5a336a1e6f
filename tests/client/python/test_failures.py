import _thread
import os
import signal
import threading
import traceback

import grpc
import layertap
import numpy as np
import pytest
from harness import STREAM, await_true, scripted, stalling

PROMPT = {"prompt": {"ids": [1]}}
FINISH = {"finish": {"reason": 1}}
USAGE = {"usage": {}}


def value(numbers, shape):
    data = np.array(numbers, "<f4").tobytes()
    return {"value": {"name": "captured", "tensor": {"dtype": 1, "shape": shape, "data": data}}}


def test_a_refusal_has_the_servers_words(model):
    with pytest.raises(layertap.RequestError, match=f"nearest known: {STREAM}") as refusal:
        model.capture([1], STREAM[:-1])
    assert refusal.value.code == "INVALID_ARGUMENT"
    with pytest.raises(layertap.RequestError, match=r"run 1: .*empty.* run 0 is the call's run 2"):
        model.capture(["a", "b", "c", ""], STREAM, batch=2)


def test_a_refusal_shows_the_users_frames_and_hardly_any_other(model):
    def mistype(call):
        return list(call([1], captures=STREAM[:-1]))

    for call in (model.trace, model.generate, model.each, model.stream, model.dry_run):
        with pytest.raises(layertap.RequestError) as refusal:
            mistype(call)
        frames = traceback.extract_tb(refusal.tb)
        assert frames[1].name == "mistype" and len(frames) <= 3
        assert "".join(traceback.format_exception(refusal.value)).count("Traceback") == 1


def test_a_run_that_fails_is_an_exception(model):
    runs = [layertap.Run([1], operands={"v": scale}) for scale in (1, 1, 1, 1e30)]
    with pytest.raises(layertap.RunError, match="too large") as failure:
        model.capture(runs, STREAM, "x * v", dtype="float16", batch=2)
    assert failure.value.run == 3
    with pytest.raises(layertap.RunError, match="NaN"):
        list(model.stream([1], edits={"logits": "x * 0 / 0"}))


def test_a_misspelt_option_is_no_operand(model):
    for call in (model.generate, model.stream):
        with pytest.raises(TypeError, match="'temprature' is no option"):
            call([1], temprature=1.0)


@pytest.mark.parametrize("prompts", [[], b"text", [1.5], {"role": "user"}, [[[1]]]])
def test_what_is_no_prompt(model, prompts):
    with pytest.raises((TypeError, ValueError), match=r"prompt|token ids"):
        model.capture(prompts, STREAM)


@pytest.mark.parametrize(
    "events",
    [
        [PROMPT, value([1, 2], [2]), FINISH],
        [PROMPT, value([1, 2], [2]), USAGE],
        [PROMPT, value([1, 2], [3]), FINISH, USAGE],
    ],
)
def test_an_answer_cut_short_is_an_exception(events):
    with scripted(lambda *_: events) as model:
        with pytest.raises(layertap.IncompleteError):
            model.capture([1], STREAM)
        with pytest.raises(layertap.IncompleteError):
            model.stream([1]).result()


def test_a_retry_starts_afresh_and_a_stream_does_not():
    attempts = []

    def trace(_, context):
        attempts.append(context)
        yield from [PROMPT, {"token": {"id": 4}}, value([len(attempts)], [1])]
        if len(attempts) == 1:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", "1")])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "busy")
        if len(attempts) != 3:
            context.abort(grpc.StatusCode.UNAVAILABLE, "going away")
        yield from [FINISH, USAGE]

    with scripted(trace) as model:
        assert model.capture([1], STREAM).tolist() == [3]
        stream = model.stream([1])
        assert next(stream).id == 4
        with pytest.raises(layertap.UnavailableError, match="going away"):
            next(stream)
        with pytest.raises(layertap.IncompleteError):
            stream.result()
    assert len(attempts) == 4


@pytest.mark.parametrize("requests", [1, 2])
def test_ctrl_c_cancels_every_request(requests):
    arrived = threading.Barrier(requests, lambda: os.kill(os.getpid(), signal.SIGINT))
    trace, ended = stalling(arrived.wait)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with scripted(trace) as model:
        with pytest.raises(KeyboardInterrupt):
            model.capture([[1]] * requests, STREAM, batch=1)
        assert all(ended.acquire(timeout=20) for _ in range(requests))
    signal.signal(signal.SIGINT, before)


def test_leaving_a_stream_cancels_it():
    trace, ended = stalling()
    with scripted(trace) as model:
        for _ in model.stream([1]):
            break
        assert ended.acquire(timeout=20)


def test_a_stream_reads_little_ahead_and_its_thread_ends_with_it():
    def trace(*_):
        yield from [PROMPT, *[{"token": {"id": 4}}] * 100, FINISH, USAGE]

    with scripted(trace) as model:
        others = set(layertap._tasks._running)
        with model.stream([1]) as stream:
            next(stream)
            (task,) = set(layertap._tasks._running) - others
            assert len(model.stream([1]).result().generated) == 100
            assert task in layertap._tasks._running
        await_true(lambda: task not in layertap._tasks._running)


def test_requests_go_in_order_however_their_threads_start(monkeypatch):
    stall, waiting = stalling()[0], []
    start = _thread.start_new_thread

    def start_the_first_last(function, arguments):
        waiting.append(function)
        if len(waiting) == 3:
            monkeypatch.undo()
            for each in reversed(waiting):
                start(each, arguments)

    def trace(request, context):
        return stall(request, context) if request.runs[0].tokens.ids == [1] else [FINISH, USAGE]

    with scripted(trace, timeout=30) as model:
        monkeypatch.setattr(_thread, "start_new_thread", start_the_first_last)
        results = model.each([[0], [1], [1]], batch=1)
        next(results)
        assert len(layertap._tasks._running) >= 2  # the later ones are still under way
        results.close()


def test_timeout():
    with scripted(stalling()[0], timeout=1) as model, pytest.raises(layertap.DeadlineError):
        model.capture([1], STREAM)
