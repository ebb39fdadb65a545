"""Launchers' environments, and real processes that meet over loopback."""

import builtins
import contextlib
import os
import socket
import subprocess
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mouse_feats as mf
from mouse_feats import training
from mouse_feats.behavior.pipeline import BehaviorPipeline
from mouse_feats.cli import main
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.bouts import UNKNOWN
from mouse_feats.training.distributed import (
    ProcessInfo,
    _attempt,
    _own_device,
    find_place,
    init_distributed_mode,
    is_parallel,
    meeting_address,
    process_group,
    setup_for_distributed,
    unwrap,
)

HOST = "127.0.0.1"
TORCHRUN = dict(RANK="5", WORLD_SIZE="8", LOCAL_RANK="1", MASTER_ADDR=HOST, MASTER_PORT="2000")
BATCH = dict(
    SLURM_JOB_ID="4321",
    SLURM_NTASKS="8",
    SLURM_PROCID="0",
    SLURM_LOCALID="0",
    SLURM_JOB_NODELIST="gpu[03-05,09],x1",
)
SRUN = BATCH | dict(SLURM_STEP_ID="0", SLURM_PROCID="3", SLURM_LOCALID="1")
SINGLE = ("single", 0, 1, 0)


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name in TORCHRUN or name.startswith(("SLURM_", "TORCHELASTIC_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def without(env, name):
    return {key: value for key, value in env.items() if key != name}


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ({}, SINGLE),
        ({"MASTER_ADDR": HOST, "MASTER_PORT": "2000", "RANK": ""}, SINGLE),
        (BATCH, SINGLE),
        (BATCH | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "1"}, SINGLE),  # salloc
        (BATCH | {"SLURM_STEP_ID": "4294967290"}, SINGLE),
        (BATCH | {"SLURM_STEPID": "4294967290", "SLURM_STEP_NUM_TASKS": "8"}, SINGLE),
        (BATCH | {"SLURM_STEP_ID": str(0xFFFFFFFB)}, SINGLE),  # slurm.h: the batch step
        (BATCH | {"SLURM_STEP_ID": str(0xFFFFFFFC)}, SINGLE),  # and the extern step
        (BATCH | {"SLURM_STEP_ID": "-5"}, SINGLE),  # the batch step, printed with %d
        (without(BATCH, "SLURM_NTASKS") | {"SLURM_STEPID": "-5"}, SINGLE),
        (TORCHRUN, ("torchrun", 5, 8, 1)),
        ({"LOCAL_RANK": "-1"}, SINGLE),
        (without(SRUN, "SLURM_STEP_ID") | {"RANK": "3", "WORLD_SIZE": "8"}, ("torchrun", 3, 8, 1)),
        (SRUN | TORCHRUN, ("torchrun", 5, 8, 1)),
        (SRUN, ("slurm", 3, 8, 1)),
        (SRUN | {"WORLD_SIZE": "8"}, ("slurm", 3, 8, 1)),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "4"}, ("slurm", 3, 4, 1)),
    ],
)
def test_the_launcher_is_recognised(env, place):
    assert find_place(env) == place


@pytest.mark.parametrize(("gpus", "local"), [(0, 0), (1, 0), (4, 1), (8, 5)])
def test_without_a_local_rank_the_ranks_take_the_gpus_in_turn(monkeypatch, gpus, local):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert find_place(BATCH | without(TORCHRUN, "LOCAL_RANK")) == ("torchrun", 5, 8, local)


@pytest.mark.parametrize(
    ("changes", "url"),
    [
        ({}, "env://"),
        *[({"LOCAL_RANK": local}, "env://") for local in ("", "-1", "3", "none")],
        ({"RANK": "+0", "WORLD_SIZE": " 01 ", "MASTER_PORT": "0"}, "env://"),
        *[({"USE_LIBUV": switch}, "env://") for switch in ("0", "1", "no")],
        ({"USE_LIBUV": "1"}, "env://?use_libuv=0"),
        ({}, f"tcp://{HOST}:PORT?use_libuv=0"),
    ],
)
def test_what_torch_joins_is_joined_with_the_same_server(monkeypatch, changes, url):
    servers, real = [], dist.TCPStore

    def store(*args, **options):
        servers.append(options.get("use_libuv", True))
        return real(*args, **options)

    monkeypatch.setattr(dist, "TCPStore", store)
    monkeypatch.setattr(sys.modules["torch.distributed.rendezvous"], "TCPStore", store)
    for join in (
        lambda url: dist.init_process_group("gloo", url, rank=0, world_size=1),
        lambda url: init_distributed_mode(Namespace(dist_url=url), device="cpu"),
    ):
        env = dict(RANK="0", WORLD_SIZE="1", MASTER_ADDR=HOST, MASTER_PORT=str(free_port()))
        for name, value in (env | changes).items():
            monkeypatch.setenv(name, value)
        join(url.replace("PORT", env["MASTER_PORT"]))
        dist.destroy_process_group()
    assert servers == [servers[0]] * 2


NEEDED = without(TORCHRUN, "LOCAL_RANK")


@pytest.mark.parametrize(("env", "name"), [(env, name) for env in (NEEDED, SRUN) for name in env])
def test_a_missing_or_bad_variable_is_named(env, name):
    for broken in (without(env, name), env | {name: "[two"}):
        if name == "MASTER_ADDR" and name in broken:
            continue  # only the resolver can judge a host's name
        with pytest.raises(DataError, match=rf"\b{name}\b"):
            meeting_address(broken, find_place(broken)[0])


@pytest.mark.parametrize(
    ("name", "value"),
    [("RANK", "8"), ("RANK", "-1"), ("WORLD_SIZE", "0"), ("MASTER_PORT", "70000")],
)
def test_a_number_out_of_range_is_named(name, value):
    env = TORCHRUN | {name: value}
    with pytest.raises(DataError, match=f"^{name} is '{value}'"):
        meeting_address(env, find_place(env)[0])


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu[03-05,09],x1", "gpu03"),
        ("x1,gpu[03-05]", "x1"),
        ("gpu[7,9-11]", "gpu7"),
        ("rack[1-2]-n[008-010].ib,z", "rack1-n008.ib"),
        ("node-1", "node-1"),
    ],
)
def test_the_first_host_is_the_steps(nodes, first):
    assert meeting_address(SRUN | {"SLURM_STEP_NODELIST": nodes}, "slurm") == (first, 14321)


@given(st.integers(0, 2**32), st.integers(0, 1000))
def test_neighbouring_jobs_and_steps_get_their_own_ports(job, step):
    ports = {
        meeting_address(SRUN | {"SLURM_JOB_ID": str(j), "SLURM_STEP_ID": str(s)}, "slurm")[1]
        for j, s in [(job, step), (job + 1, step), (job, step + 1)]
    }
    assert len(ports) == 3
    assert all(1024 < port < 32768 for port in ports)


def test_a_given_address_wins():
    assert meeting_address(SRUN | {"MASTER_ADDR": HOST, "MASTER_PORT": "77"}, "slurm") == (HOST, 77)
    assert meeting_address(TORCHRUN, "torchrun", "tcp://localhost:99") == ("localhost", 99)
    assert meeting_address(TORCHRUN, "torchrun", "env://") == (HOST, 2000)
    for url in ("localhost:99", "tcp://localhost", "tcp://localhost:x"):
        with pytest.raises(DataError, match="dist_url"):
            meeting_address(TORCHRUN, "torchrun", url)


def test_the_device_follows_the_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert str(_own_device(None, "torchrun", 2)) == str(_own_device("cuda", "slurm", 2)) == "cuda:2"
    assert str(_own_device("cpu", "torchrun", 2)) == "cpu"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert str(_own_device(None, "slurm", 2)) == "cuda:0"
    with pytest.raises(DataError, match="Local rank 2 has no GPU"):
        _own_device(None, "torchrun", 2)


@pytest.mark.parametrize("seen", [{"CUDA_VISIBLE_DEVICES": "2"}, {"SLURM_LOCALID": "2"}])
def test_a_task_of_submitit_takes_the_one_gpu_that_it_sees(monkeypatch, seen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    exported = dict(RANK="6", WORLD_SIZE="8", LOCAL_RANK="2", LOCAL_WORLD_SIZE="4")
    for name, value in (exported | seen).items():
        monkeypatch.setenv(name, value)
    launcher, *place = find_place(os.environ)
    assert (place, str(_own_device(None, launcher, 2))) == ([6, 8, 2], "cuda:0")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(DataError, match="Local rank 2 has no GPU"):
        _own_device(None, launcher, 2)


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_joining_twice_and_leaving_a_borrowed_group(monkeypatch, tmp_path, scheme):
    for name, value in dict(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0").items():
        monkeypatch.setenv(name, value)
    url = f"tcp://{HOST}:{free_port()}" if scheme == "tcp" else (tmp_path / "meet").as_uri()
    args = Namespace(dist_url=url)
    info = init_distributed_mode(args, device="cpu")
    try:
        assert (args.rank, args.world_size, args.gpu, dist.get_backend()) == (0, 1, 0, "gloo")
        with process_group() as again:
            assert again == info == init_distributed_mode(args)
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()


def test_a_peer_that_never_comes_is_given_up_on(monkeypatch):
    alone = dict(RANK="0", LOCAL_RANK="0", MASTER_PORT=str(free_port()))
    for name, value in (TORCHRUN | alone).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(DataError, match="Rank 0 of 8 could not meet"):
        init_distributed_mode(device="cpu", timeout=0.3)
    assert not dist.is_initialized()


@pytest.mark.parametrize("terminal", [True, False])
def test_the_shell_of_a_wide_srun_is_told_why_it_waits(monkeypatch, recwarn, terminal):
    shell = dict(SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_STEP_NUM_TASKS="8", SLURM_PTY_PORT="1")
    for name, value in (SRUN | shell | dict(MASTER_ADDR=HOST, MASTER_PORT=free_port())).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(os, "isatty", lambda descriptor: terminal)
    with pytest.raises(DataError, match="7 did not come"):
        init_distributed_mode(device="cpu", timeout=0.3)
    said = [str(warning.message) for warning in recwarn if warning.category is DataWarning]
    assert ["SLURM_STEP_NUM_TASKS=1" in text for text in said] == [True] * terminal
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert init_distributed_mode(device="cpu").launcher == "single"


def test_silence_does_not_stack(capsys):
    original = builtins.print
    setup_for_distributed(False)
    print("lost")
    restore = setup_for_distributed(True)
    print("heard", force=True)
    restore()
    assert builtins.print is original
    assert capsys.readouterr().out == "heard\n"


def test_unwrapping_at_any_nesting():
    bare = nn.ModuleDict({"module": nn.Linear(1, 1)})
    compiled = torch.compile(bare, backend="eager")
    nested = torch.compile(nn.DataParallel(compiled), backend="eager")
    assert all(unwrap(model) is bare for model in (bare, compiled, nested))
    assert [is_parallel(model) for model in (bare, compiled, nested)] == [False, False, True]


def test_every_name_of_the_layer_stays_callable():
    for _ in range(2):  # importing a submodule must not hide a function of the same name
        assert all(callable(getattr(training, name)) for name in training.__all__)


@pytest.fixture
def start(tmp_path):
    """Start Python with some arguments and variables; whatever still runs at the end is stopped."""
    started = []

    def start(*arguments, **env):
        log = tmp_path / f"process{len(started)}"
        with open(f"{log}.out", "w") as out, open(f"{log}.err", "w") as err:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | {"OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in env.items()},
                stdout=out,
                stderr=err,
            )
        process.out, process.err = log.with_suffix(".out"), log.with_suffix(".err")
        started.append(process)
        return process

    yield start
    for process in started:
        process.terminate()  # torchrun passes this on to its workers
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(40)
        process.kill()


def succeed(*processes):
    for process in processes:
        assert process.wait(300) == 0, process.err.read_text()
    return [process.out.read_text() for process in processes]


def srun(start, *arguments):
    step = dict(SLURM_JOB_ID=4321, SLURM_STEP_ID=0, SLURM_STEP_NUM_TASKS=2)
    step |= dict(SLURM_STEP_NODELIST="127.0.0.[1-2]", SLURM_LOCALID=0)
    while True:  # a job id whose port is free
        with (
            contextlib.suppress(OSError),
            socket.create_server((HOST, 10_000 + step["SLURM_JOB_ID"])),
        ):
            break
        step["SLURM_JOB_ID"] += 1
    return [start(*arguments, **step, SLURM_PROCID=rank) for rank in range(2)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The arguments of a tiny simulated training, and the weights that one process reaches."""
    folder = tmp_path_factory.mktemp("job")
    mf.simulate_dataset(folder / "data", videos_per_lab=2, test_videos_per_lab=1, seconds=20)
    (folder / "tiny.toml").write_text(
        "batch_size = 4\n[model]\nwidth = 8\ndepth = 2\ndropout = 0\n"
    )
    arguments = ["train", str(folder / "data"), "--config", str(folder / "tiny.toml")]
    arguments += ["--device", "cpu", "--steps", "6"]
    halves, whole = [], BehaviorPipeline.process_entire_batch

    def counting(self, batch, *rest):
        halves.append([int((half != UNKNOWN).sum()) for half in batch["labels"].chunk(2)])
        return whole(self, batch, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BehaviorPipeline, "process_entire_batch", counting)
        assert main([*arguments, "--out", str(folder / "one")]) == 0
    assert any(first != second for first, second in halves), "the ranks' masks must be unequal"
    return ["-m", "mouse_feats", *arguments], folder / "one"


def assert_same_run(found, expected):
    names = [
        sorted(path.name.split(".tfevents")[0] for path in run.rglob("*"))
        for run in (found, expected)
    ]
    assert names[0] == names[1]
    weights = [mf.load_run(run).networks[0].state_dict() for run in (found, expected)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


LAUNCH = ["-m", "torch.distributed.run", "--local-addr", HOST]  # what the `torchrun` script runs


def test_two_processes_reach_the_weights_of_one(job, start, tmp_path):
    command, one = job
    run = tmp_path / "run"
    (said,) = succeed(start(*LAUNCH, "--standalone", "--nproc-per-node", 2, *command, "--out", run))
    assert said.count("threshold") == 1
    assert_same_run(run, one)


@pytest.mark.slow
def test_two_launchers_as_two_nodes(job, start, tmp_path):
    command, one = job
    meet = [*LAUNCH, "--nnodes", 2, "--master-addr", HOST, "--master-port", free_port()]
    nodes = [start(*meet, "--node-rank", n, *command, "--out", tmp_path / "run") for n in range(2)]
    first, second = succeed(*nodes)
    assert "threshold" in first
    assert not second
    assert_same_run(tmp_path / "run", one)


@pytest.mark.slow
def test_slurms_variables(job, start, tmp_path):
    command, one = job
    tasks = srun(start, *command, "--out", tmp_path / "run")
    first, second = succeed(*tasks)
    assert "threshold" in first
    assert not second
    assert not tasks[1].err.read_text()
    assert_same_run(tmp_path / "run", one)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_the_job(job, start, tmp_path, victim):
    # No launcher watches these two, so the survivor has to notice by itself.
    tasks = srun(start, *job[0], "--steps", 10**6, "--out", tmp_path / "run")
    deadline = time.monotonic() + 300
    while not any(path.stat().st_size > 200 for path in tmp_path.rglob("events.out.*")):
        assert time.monotonic() < deadline
        assert all(task.poll() is None for task in tasks)
        time.sleep(0.2)
    tasks[victim].kill()
    survivor = tasks[1 - victim]
    assert survivor.wait(60) == 1
    said = survivor.err.read_text()
    assert f"error: Rank {1 - victim} of 2 lost contact" in said
    assert "Traceback" not in said
    assert not (tmp_path / "run" / "run.json").exists()


TOGETHER = """
import pytest, torch
from mouse_feats.core.errors import DataError
from mouse_feats.training import *

def fail(error):
    raise error

for _ in range(2):
    with process_group("cpu", timeout=120) as info:
        rank = info.rank
        assert on_rank_zero(lambda: [rank, "x"]) == [0, "x"]
        with pytest.raises(DataError, match="^full$"):
            on_rank_zero(lambda: fail(DataError("full")))
        with pytest.raises(DataError if rank else KeyError, match="lost"):
            on_rank_zero(lambda: fail(KeyError("lost")))
        own = [{"a": torch.tensor(1.0)}, {"b": 7, "a": 5}][rank]
        assert reduce_metrics(own, weight=[3, 1][rank]) == {"a": 2, "b": 7}
        assert [reduce_metrics(own, op)["a"] for op in ("sum", "min", "max")] == [6, 1, 5]
        assert reduce_metrics({"a": [4, float("nan")][rank]}, weight=1 - rank) == {"a": 4}
        bare = torch.nn.Linear(1, 1)
        assert unwrap(torch.nn.parallel.DistributedDataParallel(bare)) is bare
        pprint_args({"rank": rank})
    assert not torch.distributed.is_initialized()
with pytest.raises(RuntimeError, match="a bug"), process_group("cpu", timeout=120):
    torch.distributed.barrier()
    raise RuntimeError("a bug")
"""


@pytest.mark.slow
def test_ranks_share_results_errors_and_metrics_in_one_group_after_another(start):
    assert succeed(*srun(start, "-c", TOGETHER)) == ["rank  0\n" * 2, ""]


LEAVES_NO_THREAD = """
import pathlib, torch
from mouse_feats.training import process_group

with process_group("cpu"):
    import torch.distributed.nn  # as making an optimiser does
print([p for p in pathlib.Path("/proc/self/task").glob("*/comm") if "gloo" in p.read_text()])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_group_leaves_no_thread_to_abort_the_exit(start):
    assert succeed(*srun(start, "-c", LEAVES_NO_THREAD))[0] == "[]\n"


ENDS_OFTEN = """
import faulthandler, torch
from mouse_feats.training import process_group

for _ in range(100):
    faulthandler.dump_traceback_later(60, exit=True)
    with process_group("cpu"):
        for _ in range(3):
            torch.distributed.all_reduce(torch.ones(1))  # which a thread of gloo's has to free
"""


@pytest.mark.slow
def test_a_group_that_ends_straight_after_a_collective_does_not_hang(start):
    succeed(*srun(start, "-c", ENDS_OFTEN))


FAILS_ONCE = """
import os, pathlib, sys, time, torch
from mouse_feats.training import process_group

with process_group("cpu", timeout=120) as info:
    mark = pathlib.Path(sys.argv[1], f"started{info.rank}")
    first = not mark.exists()
    mark.touch()
    torch.distributed.barrier()
    if first:
        os._exit(1) if info.rank else time.sleep(300)
    print("restart count", os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


@pytest.mark.slow
def test_nodes_meet_again_when_torchrun_restarts_them(start, tmp_path):
    (tmp_path / "worker.py").write_text(FAILS_ONCE)
    meet = [*LAUNCH, "--nnodes", 2, "--max-restarts", 1, "--rdzv-backend", "c10d"]
    meet += ["--rdzv-endpoint", f"{HOST}:{free_port()}", "--rdzv-conf"]
    nodes = [start(*meet, f"is_host={n}", tmp_path / "worker.py", tmp_path) for n in (1, 0)]
    assert sorted(succeed(*nodes)) == ["restart count 0\n", "restart count 1\n"]


def test_each_attempt_gets_a_name_of_its_own_whatever_the_dead_left():
    store, names = dist.HashStore(), []
    for size in (3, 2, 4):
        ranks = [ProcessInfo(r, size, r, torch.device("cpu"), "torchrun") for r in range(size)]
        with ThreadPoolExecutor(size) as pool:
            names += set(pool.map(lambda info: _attempt(store, info, 60), ranks[::-1]))
        store.add("asked", 1)  # a rank that died waiting for its answer
    assert len(names) == len(set(names)) == 3
