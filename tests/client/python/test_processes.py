"""Ctrl-C, forks and exits. Each happens in a Python of its own, which must end by itself."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import grpc
import layertap
import pytest
from harness import FIXTURE, STREAM, assert_close, await_true, scripted, stalling

PRELUDE = f"""
import layertap, multiprocessing, os, sys, threading
STREAM = {STREAM!r}
"""
forks = pytest.mark.skipif(grpc.__version__ == "1.78.1", reason="this grpcio cannot fork")


@contextlib.contextmanager
def python(code, *arguments):
    """Its group holds the process and its forks, and is ended with the block."""
    command = [sys.executable, "-uc", PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(code, *arguments):
    with python(code, *arguments) as process:
        output = process.communicate(timeout=60)[0]
        assert process.returncode == 0
        return output.split()


def test_the_callers_thread_never_runs_grpc(model):
    """That thread is where a KeyboardInterrupt is raised, and gRPC's locks do not survive one."""
    packages = set()

    def note(frame, *_):
        packages.add(frame.f_globals.get("__package__"))

    sys.setprofile(note)
    try:
        model.tokenize("one")
        model.dry_run([1], STREAM)
        model.capture([1], STREAM)
        list(model.stream([1], 3))
        with model.stream([1], 100, ignore_eos=True) as stream:
            next(stream)
        with contextlib.closing(model.each([[1]] * 9, STREAM, batch=1)) as results:
            next(results)
    finally:
        sys.setprofile(None)
    assert "layertap" in packages and "grpc" not in packages


def test_the_model_is_usable_after_ctrl_c_at_any_moment(model):
    code = """
    import random, signal
    model, dice, interrupted = layertap.connect(sys.argv[1]), random.Random(0), 0
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    calls = [lambda: model.tokenize("one"), lambda: model.dry_run([1], STREAM),
             lambda: list(model.stream([1], 3)), lambda: model.capture([[1]] * 3, STREAM, batch=1)]
    for turn in range(200):
        try:
            signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-5, 2e-3))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                calls[turn % 4]()
        except KeyboardInterrupt:
            interrupted += 1
        calls[turn % 4]()
    print(interrupted)
    """
    assert int(output_of(code, model.address)[0]) > 150


@pytest.mark.parametrize("held", ["model.each([[0], [1], [1]], batch=1)", "model.stream([1])"])
def test_python_exits_while_a_call_is_unfinished(held):
    def trace(request, context):
        if request.runs[0].tokens.ids == [1]:
            return stall(request, context)
        assert arrived.acquire(timeout=60)
        return [{"finish": {"reason": 1}}, {"usage": {}}]

    arrived = threading.Semaphore(0)
    stall, ended = stalling(arrived.release)
    with scripted(trace) as model:
        output_of(
            f"model = layertap.connect(sys.argv[1]); held = {held}; next(held)", model.address
        )
        assert ended.acquire(timeout=20)


@forks
def test_forked_and_spawned_workers_use_the_parents_model():
    code = """
    import functools
    model = layertap.serve(sys.argv[1], device="cpu", threads=1)
    first = float(model.capture([5], STREAM)[0, 0])

    def inherited(_):
        return float(model.capture([5], STREAM)[0, 0])

    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(inherited, range(4)) == [first] * 4
    pickled = functools.partial(model.capture, path=STREAM)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(pickled, [[5]])[0][0, 0] == first
    if os.fork() == 0:
        sys.exit()  # which runs the child's finalizers
    assert os.wait()[1] == 0 and inherited(0) == first
    """
    output_of(code, FIXTURE)


@forks
def test_a_fork_while_calls_are_under_way(model):
    code = """
    model = layertap.connect(sys.argv[1])
    held = model.each(([1] * 50 for _ in range(10**9)), "logits", batch=16)
    for turn in range(10):
        next(held)
        if os.fork() == 0:
            try:
                print(len(model.capture([1, 2], STREAM)))
                list(held)
            except layertap.LayertapError as error:
                assert "fork" in str(error)
            sys.exit()
        assert os.wait()[1] == 0
        for _ in range(16):
            next(held)
    """
    assert output_of(code, model.address) == ["2"] * 10


def test_a_child_that_cannot_use_grpc_is_told_so():
    code = """
    import grpc
    model = layertap.connect(sys.argv[1])

    def try_in_a_child():
        if os.fork() == 0:
            try:
                model.trace([1])
            except layertap.LayertapError as error:
                print(error)
            os._exit(0)
        os.wait()

    real, grpc.__version__ = grpc.__version__, "1.78.1"
    try_in_a_child()
    grpc.__version__, layertap._forks._LONGEST_WAIT_SECONDS = real, 0.2
    endless = model.stream([1])
    next(endless)
    try_in_a_child()
    """
    with scripted(stalling()[0]) as model:
        said = " ".join(output_of(code, model.address))
    assert "install another version" in said and "during a long request" in said


def test_a_private_server_ends_with_its_killed_parent_though_a_child_lives():
    code = """
    model = layertap.serve(sys.argv[1], device="cpu", threads=1)
    if os.fork() == 0:
        print(model.address)
    input()
    """

    def is_gone():
        try:
            layertap.connect(address, retries=0).close()
        except layertap.UnavailableError:
            return True

    with python(code, FIXTURE) as owner:
        address = owner.stdout.readline().strip()
        assert not is_gone()
        owner.kill()
        owner.wait()
        await_true(is_gone)
        os.killpg(owner.pid, 0)  # the child is still there
    shutil.rmtree(Path(address.removeprefix("unix:")).parent)


def test_a_pickled_model_owns_no_server(model, expected):
    with pickle.loads(pickle.dumps(model)) as twin:
        assert twin.address == model.address
        assert_close(twin.capture(expected.ids, STREAM), expected[STREAM])
    assert_close(model.capture(expected.ids, STREAM), expected[STREAM])


def test_a_pickled_model_holds_no_token(start, tmp_path, monkeypatch):
    secret, file = "0123456789abcdef0123456789abcdef", tmp_path / "token"
    file.touch(0o600)
    file.write_text(secret)
    address = start(f"--token-file={file}").address
    with pytest.raises(TypeError, match="token_file="):
        pickle.dumps(layertap.connect(address, token=secret))
    by_file = pickle.dumps(layertap.connect(address, token_file=file))
    assert pickle.loads(by_file).tokenize([1]).ids == [1]
    monkeypatch.setenv("LAYERTAP_TOKEN", secret)
    by_environment = pickle.dumps(layertap.connect(address))
    assert pickle.loads(by_environment).tokenize([1]).ids == [1]
    assert secret.encode() not in by_file + by_environment
