"""After any failure of `save`, the path has the complete old file or the complete new file."""

import errno
import itertools
import os
import resource
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import hadamard as hd
from hadamard.storage import files
from tests.helpers import assert_same_parameters

WIDTHS = [256, 256, 1]
SAVE_SCRIPT = f"""
import os, resource, signal, sys
import hadamard as hd
from hadamard.storage import atomic

path, mode, limit = sys.argv[1], sys.argv[2], int(sys.argv[3])
nets = [hd.Network({WIDTHS}, seed=seed, jit=False) for seed in (2, 1)]

def kill_after_limit(frame, event, argument):
    global limit
    if frame.f_code.co_filename != atomic.__file__:
        return None
    limit -= 1
    if limit < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return kill_after_limit

if mode == "line":
    sys.settrace(kill_after_limit)
if mode == "byte":
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
nets[0].save(path)
while mode == "loop":
    print(flush=True)
    for net in nets:
        net.save(path)
"""


def create_network(seed):
    return hd.Network(WIDTHS, seed=seed, jit=False)


@pytest.fixture
def path(tmp_path):
    create_network(1).save(tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


def load_verified_seed(path):
    net = hd.load(path)
    assert_same_parameters(net, create_network(net.seed))
    return net.seed


def start_save_process(path, mode, limit=0):
    command = [sys.executable, "-B", "-c", SAVE_SCRIPT, path, mode, str(limit)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def wait_for_exit(process):
    process.communicate()
    return process.returncode


@pytest.mark.slow
def test_killed_before_each_line_of_a_save(path):
    seeds = []
    for line in itertools.count():
        create_network(1).save(path)
        status = wait_for_exit(start_save_process(path, "line", line))
        if status == 0:
            break
        assert status == -signal.SIGKILL
        seeds.append(load_verified_seed(path))
    assert seeds == sorted(seeds)
    assert set(seeds) == {1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("written_bytes", [0, 5, 4096, 200_000])
def test_killed_during_the_write(path, written_bytes):
    assert wait_for_exit(start_save_process(path, "byte", written_bytes)) == -signal.SIGXFSZ
    assert load_verified_seed(path) == 1


@pytest.mark.slow
def test_killed_at_random_times_with_a_concurrent_reader(path):
    for delay in np.random.default_rng(0).uniform(0, 0.02, 25):
        with start_save_process(path, "loop") as process:
            try:
                assert process.stdout.readline()
                assert load_verified_seed(path) in (1, 2)
                time.sleep(delay)
            finally:
                process.kill()
        assert load_verified_seed(path) in (1, 2)


def assert_only_old_file_exists(path):
    assert load_verified_seed(path) == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("available_bytes", [0, 100_000])
def test_disk_full_during_the_write(path, available_bytes):
    net, limits = create_network(2), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (available_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            net.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_only_old_file_exists(path)


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_error_during_fsync(path, monkeypatch, fault):
    def raise_fault(descriptor):
        raise fault

    monkeypatch.setattr(os, "fsync", raise_fault)
    with pytest.raises(type(fault)):
        create_network(2).save(path)
    assert_only_old_file_exists(path)


def test_symbolic_links_and_permissions_are_preserved(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    create_network(2).save(str(link))
    assert link.is_symlink()
    assert load_verified_seed(path) == 2
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("method", ["save", "export_onnx"])
@pytest.mark.parametrize("mode", [0o400, 0o555])
@pytest.mark.parametrize("is_link", [False, True])
def test_read_only_file_is_not_replaced(path, tmp_path_factory, method, mode, is_link):
    if method == "export_onnx":
        pytest.importorskip("onnx")
    target = tmp_path_factory.mktemp("links") / "latest" if is_link else path
    if is_link:
        target.symlink_to(path)
    path.chmod(mode)
    with pytest.raises(PermissionError, match="read-only") as raised:
        getattr(create_network(2), method)(target)
    assert raised.value.filename == str(target)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert_only_old_file_exists(path)


def test_file_that_only_other_users_may_write_is_not_replaced():
    net, user_id = create_network(2), os.geteuid()
    with tempfile.TemporaryDirectory() as directory:  # `tmp_path` is not accessible to other users
        os.chmod(directory, 0o777)
        path = Path(directory, "net.safetensors")
        create_network(1).save(path)
        path.chmod(0o644 if user_id == 0 else 0o464)
        os.seteuid(user_id or 65534)  # root may write to any file
        try:
            with pytest.raises(PermissionError, match="read-only"):
                net.save(path)
        finally:
            os.seteuid(user_id)
        assert_only_old_file_exists(path)


def test_invalid_paths_are_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="Pass a file path"):
            create_network(1).save(target)
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        create_network(1).save(tmp_path / "absent" / "net")


def test_large_file_is_hashed_concurrently_and_loads(path):
    net = hd.Network([600, 500], seed=0)
    net.save(path)
    assert path.stat().st_size > files._MIN_CONCURRENT_BYTES
    assert (
        hd.load(path).parameters["dense1.weight"].tolist()
        == net.parameters["dense1.weight"].tolist()
    )
