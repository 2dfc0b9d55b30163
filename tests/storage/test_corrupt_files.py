"""A corrupt file either raises ValueError or loads as the identical network."""

import hashlib
import json
import pickle
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

import hadamard as hd
from hadamard.storage import files
from tests.helpers import collect_state, generate_regression_data


@pytest.fixture
def path(tmp_path):
    net = hd.Network([3, 8, 1], batch_norm=True, dropout=0.1, standardize=True, seed=0, jit=False)
    net.fit(*generate_regression_data(), epochs=2, optimizer=hd.Adam(hd.Cosine(0.01, 50)))
    net.save(tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


def corrupt_bytes(content, rng):
    content = bytearray(content)
    offset, source_offset = rng.integers(len(content), size=2)
    length = min(rng.integers(1, 64), len(content) - offset)
    match rng.integers(8):
        case 0:
            del content[offset:]
        case 1:
            content[offset] ^= 1 << rng.integers(8)
        case 2:
            content[offset : offset + length] = rng.bytes(length)
        case 3:
            content[offset : offset + length] = bytes(length)
        case 4:
            content[offset:offset] = rng.bytes(length)
        case 5:
            content[offset : offset + length] = content[source_offset : source_offset + length]
        case 6:
            content[rng.integers(8)] = rng.integers(256)  # the header's length
        case 7:  # replacing a digit keeps the JSON well formed
            digit_offsets = [index for index, byte in enumerate(content) if byte in b"0123456789"]
            content[rng.choice(digit_offsets)] = rng.choice(list(b"0123456789"))
    return content


def test_random_truncations_and_corruptions(path):
    content, expected, rejected_count = path.read_bytes(), collect_state(hd.load(path)), 0
    for seed in range(1000):
        path.write_bytes(corrupt_bytes(content, np.random.default_rng(seed)))
        try:
            assert collect_state(hd.load(path)) == expected, f"seed {seed} changed the network"
        except ValueError as error:
            assert str(path) in str(error)
            rejected_count += 1
    print(f"{rejected_count} rejected")
    assert rejected_count > 950


def read_file(path):
    with safe_open(path, "np") as file:
        return file.metadata(), file.get_tensors()


def rewrite_file(path, modify):
    """Modify a file and recompute its digest, as a faulty third-party writer would."""
    metadata, arrays = read_file(path)
    description = json.loads(metadata["network"])
    modify(description, arrays)
    text = json.dumps(description)
    metadata |= {"network": text, "digest": files.compute_digest(text, arrays)}
    path.write_bytes(safetensors.numpy.save(arrays, metadata))


def get_layer(description, index):
    return description["architecture"]["layers"][index]


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda d, _: get_layer(d, 0).update(inputs=10**12), "description needs float32 of shape"),
        (lambda d, _: get_layer(d, 0).update(kind="os.system"), "unknown layer kind 'os.system'"),
        (lambda d, _: get_layer(d, 2).update(function={"kind": "eval"}), "no activation"),
        (lambda d, _: d["run"].update(steps=-1), "steps must be at least 0"),
        (lambda d, _: d["run"].update(steps=10**30), "count for steps"),
        (lambda d, _: d["run"].update(frozen=["dense7"]), "run.frozen.*dense7"),
        (lambda d, _: d["run"].update(columns=["a"]), "columns"),
        (lambda d, _: d["run"]["updates"].update(dense1=99), "count for dense1"),
        (lambda d, _: d["run"]["optimizer"].update(kind="lion"), "not valid.*lion"),
        (lambda d, _: d.update(dtype="float64"), "description needs float64"),
        (lambda d, _: d.pop("seed"), "not valid"),
        (lambda _, a: a.pop("dense2.bias"), "dense2.bias is missing or extra"),
        (lambda _, a: a.update({"dense2.bias": np.float32([np.nan])}), "NaN"),
        (lambda _, a: a.update({"dense2.bias": np.int32([1])}), "not float32, float64 or uint32"),
    ],
)
def test_invalid_description_with_a_valid_digest(path, modify, message):
    rewrite_file(path, modify)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            hd.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_files_of_other_formats_are_rejected(path):
    metadata, arrays = read_file(path)
    for content, message in (
        (safetensors.numpy.save(arrays, metadata | {"version": "3"}), "Upgrade hadamard"),
        (safetensors.numpy.save(arrays), "not one that Network.save wrote"),
        (pickle.dumps(hd.load(path)), "not a saved network"),
        (b"", "not a saved network"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            hd.load(path)
    with pytest.raises(FileNotFoundError):
        hd.load(path.with_name("absent"))


def test_file_too_large_for_memory_is_rejected(path, monkeypatch):
    monkeypatch.setattr(files, "get_memory_limit", lambda: 1000)
    with pytest.raises(ValueError, match="GB of memory"):
        hd.load(path)


def test_digest_is_as_documented(path):
    metadata, arrays = read_file(path)
    records = [b"\0%b\0%b" % (name.encode(), arrays[name].tobytes()) for name in sorted(arrays)]
    expected = hashlib.sha256(metadata["network"].encode() + b"".join(records))
    assert metadata["digest"] == f"sha256:{expected.hexdigest()}"
