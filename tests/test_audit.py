import json
import tracemalloc

import pytest

from placement import PlanError
from placement.audit import audit
from placement.cli import main

GB = 10**9


def record(label, allocated, weights, state, prefix="weight."):
    """As people log it by hand, for an int8 model with its weights and state in two places."""
    component = {
        "parameters": {f"{weights}/torch.int8": 7 * GB},
        "bnb_state": {
            f"{prefix}CB/{state}/torch.int8": 7 * GB,
            f"{prefix}SCB/{state}/torch.float32": 5000,
        },
    }
    return json.dumps(
        {"label": label, "pid": 1, "allocated": allocated, "components": {"unet": component}}
    )


LINES = [
    record("offloaded", 7 * GB + 9000, "cpu", "cuda:0"),
    record("still", 7 * GB + 9000, "cpu", "cuda:0"),
    record("fixed", 0, "cpu", "cpu"),
    record("running", 7 * GB + 50_000_000, "cuda:0", "cuda:0", ""),
    record("decode", 10 * GB + 5000, "cuda:0", "cuda:0", ""),
]
FORMS = {
    "lines": "\n".join(LINES).encode(),
    "pasted": "".join(f"| {line} |\n" for line in LINES).encode() + b"|\n",
    "respelt": "\n".join(LINES).replace("5000}", '"5000"}').replace("9000,", "9000.0,").encode(),
    "windows": "\r\n".join(LINES).encode("utf-8-sig"),
    "logger": "".join(f"INFO caf\xe9 {line}\n" for line in LINES).encode("cp1252"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_leak_is_named_once_from_where_it_began(tmp_path, form):
    (tmp_path / "log").write_bytes(FORMS[form])
    report = audit(tmp_path / "log")
    leak, rest = report["findings"]
    assert leak == {
        "kind": "leak",
        "component": "unet",
        "began": "offloaded",
        "line": 1,
        "ended": "fixed",
        "bytes": 7 * GB + 5000,
        "tensors": {"weight.CB on cuda:0": 7 * GB, "weight.SCB on cuda:0": 5000},
    }
    assert (rest["kind"], rest["began"], rest["bytes"]) == ("unaccounted", "decode", 3 * GB)
    assert report["skipped"]["count"] == 0


def test_the_command_says_what_it_skipped(tmp_path, capsys):
    lines = [
        LINES[0],
        "step 5: loss 0.1",
        '{"label": "x", "allocated": "a"}',
        '{"a":' * 9000,
        LINES[2][:60],
    ]
    (tmp_path / "log").write_text("\n".join(lines))
    assert main(["audit", str(tmp_path / "log")]) == 1
    output = capsys.readouterr().out
    assert "7,000,005,000 bytes" in output and "Skipped 4 lines" in output
    assert "line 2: not a record" in output and "line 5: cut off" in output
    assert main(["audit", str(tmp_path / "log"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["leaked"] == {"offloaded": 7 * GB + 5000}


def test_memory_does_not_grow_with_other_output(tmp_path):
    (tmp_path / "log").write_text("x" * 30_000_000 + "\nnoise\n" * 50_000 + LINES[2])
    tracemalloc.start()
    report = audit(tmp_path / "log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(report["records"]) == 1 and peak < 5_000_000


def test_a_version_1_record_opens_whole(tmp_path):
    (tmp_path / "log").write_text(
        '{"label": "train", "pid": 7, "allocated": 4608, "reserved": 8192, "peak": 4608, '
        '"free_total": [1, 2], "components": {"text_encoder": {"parameters": {}, "bnb_state": {}, '
        '"attributes": {"cache/cuda:0/torch.float32": 512}, "released": true}, "optimizer": '
        '{"parameters": {}, "bnb_state": {}, "state": {"cuda:0/torch.float32": 4096}}}, '
        '"version": 1, "accounted": 4608}\n'
    )
    report = audit(tmp_path / "log")
    assert report["records"][0]["components"] == {"text_encoder": 512, "optimizer": 4096}
    assert [finding["tensors"] for finding in report["findings"]] == [{"cache on cuda:0": 512}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no memory record"),
        (LINES[0].encode("utf-16"), "UTF-8"),
        (b'{"label": "", "allocated": 0, "version": 2}', "log:1: version 2 is newer"),
    ],
)
def test_a_file_that_is_no_log(tmp_path, content, message):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(PlanError, match=message):
        audit(tmp_path / "log")


def test_every_record_in_a_line_is_read(tmp_path):
    wrong = '{"label": "a", "allocated": "", "components": []}'
    (tmp_path / "log").write_text(f'{{"loss": 1}} {LINES[1][:70]}{LINES[0]}{LINES[2]}\n{wrong}')
    report = audit(tmp_path / "log")
    assert [row["label"] for row in report["records"]] == ["offloaded", "fixed"]
    assert report["skipped"]["count"] == 2


def test_a_lora_on_the_device_does_not_hide_a_leak(tmp_path):
    line = LINES[0].replace('"parameters": {', '"parameters": {"cuda:0/torch.float32": 1000, ')
    (tmp_path / "log").write_text(line)
    assert audit(tmp_path / "log")["leaked"] == {"offloaded": 7 * GB + 5000}
