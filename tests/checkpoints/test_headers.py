"""A header is untrusted: whatever is wrong with it gets a short message that names the file."""

import json
import os
import random
import struct
import sys

import pytest
import torch
from checkpoint_files import write_gguf
from safetensors.torch import save_file

from placement import StateError
from placement.checkpoints.contents import read_weights
from placement.cli import main
from placement.runtime.loading.weight_files import open_weights

STATE = {
    "a.weight": torch.arange(256.0).view(4, 64),
    "b.weight": torch.ones(8, 2, 2),
    "c": torch.ones(3),
}


@pytest.fixture
def gguf_file(tmp_path):
    return write_gguf(tmp_path / "a.gguf", STATE, "Q8_0", "flux")[0]


def gguf_header(tensors=0, fields=0, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + rest


def text(value):
    return struct.pack("<Q", len(value)) + value


def safetensors_header(header):
    return text(json.dumps(header).encode())


def test_a_gguf_header_is_read_as_its_own_package_reads_it(gguf_file):
    gguf = pytest.importorskip("gguf")
    found = read_weights(gguf_file)
    for tensor in gguf.GGUFReader(gguf_file).tensors:
        assert found[tensor.name][1:] == (
            STATE[tensor.name].shape,
            tensor.data_offset,
            tensor.n_bytes,
        )
    assert [tensor.dtype for tensor in found.values()] == ["Q8_0", "Q8_0", "float32"]


ABSURD = {
    "empty.gguf": b"",
    "a page.gguf": b"<!DOCTYPE html>",
    "a pointer.safetensors": b"version https://git-lfs.github.com/spec/v1\n",
    "tensors.gguf": gguf_header(tensors=2**63),
    "name.gguf": gguf_header(fields=1, rest=struct.pack("<Q", 2**62)),
    "strings.gguf": gguf_header(fields=1, rest=text(b"a") + struct.pack("<IIQ", 9, 8, 2**40)),
    "numbers.gguf": gguf_header(fields=1, rest=text(b"a") + struct.pack("<IIQ", 9, 6, 2**60)),
    "nested.gguf": gguf_header(fields=1, rest=text(b"a") + struct.pack("<IIQ", 9, 9, 1) * 999),
    "aligned.gguf": gguf_header(
        fields=1, rest=text(b"general.alignment") + struct.pack("<II", 4, 0)
    ),
    "type.gguf": gguf_header(1, rest=text(b"a") + struct.pack("<IQIQ", 1, 32, 999, 0)),
    "shape.gguf": gguf_header(1, rest=text(b"a") + struct.pack("<IQQIQ", 2, 2**62, 2**62, 0, 0)),
    "deep.safetensors": text(b"[" * 100_000),
    "huge.SFT": safetensors_header(
        {"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}
    ),
    "many.safetensors": safetensors_header(dict.fromkeys(map(str, range(100_001)))),
}


@pytest.mark.parametrize("name", ABSURD)
def test_an_absurd_file_is_refused_with_no_traceback(tmp_path, capsys, name):
    (file := tmp_path / name).write_bytes(ABSURD[name])
    for option in (f"--model={file}", f"--set=files.vae={file}"):
        assert main(["plan", "flux-lora", option]) == 2
        assert f"{name}: is truncated or damaged" in capsys.readouterr().err
    with pytest.raises(StateError, match="truncated or damaged"):
        open_weights(file)


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_any_cut_is_refused_and_any_changed_byte_is_read_or_refused(tmp_path, gguf_file, kind):
    save_file(STATE, tmp_path / "a.safetensors")
    file = tmp_path / f"a.{kind}"
    whole, chance = file.read_bytes(), random.Random(0)
    end = max(tensor.start + tensor.nbytes for tensor in read_weights(file).values())
    for size in range(0, end, 7):
        file.write_bytes(whole[:size])
        with pytest.raises(StateError, match="truncated or damaged"):
            read_weights(file)
    refused = 0
    for _ in range(600):
        changed = bytearray(whole)
        changed[chance.randrange(330)] = chance.choice([0, 1, 9, 255, chance.randrange(256)])
        file.write_bytes(changed)
        try:
            open_weights(file)
        except StateError:
            refused += 1
    assert 100 < refused < 600


def test_gguf_without_its_package_names_the_extra(gguf_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(StateError, match=r"diffusion-placement\[gguf\]"):
        read_weights(gguf_file)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(pipe := tmp_path / "a.safetensors")
    with pytest.raises(StateError, match="is not a file"):
        read_weights(pipe)
