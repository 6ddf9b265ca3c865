"""`fit --output` writes a copy of a job that fits, and changes nothing else in it."""

import os
import shutil

import pytest
from support import ROOT

from placement import PlanError
from placement.cli import main
from placement.formats import editing
from placement.formats.shells import dialects
from placement.jobs import copies, known, models

RUN = (
    "python flux_train_network.py --ae a --network_module networks.lora_flux --mixed_precision bf16"
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "examples" / "jobs", tmp_path / "jobs")


@pytest.fixture
def fit(capsys):
    def fit(job, *more):
        status = main(["fit", str(job), "--budget=12GiB", *map(str, more)])
        return status, " ".join("".join(capsys.readouterr()).split())

    return fit


def edited(path, text, edits):
    path.write_bytes(text.encode())
    job = known.read_job(path, *dialects.read_source(path), None, models.shipped_facts)
    copies.write(job, edits, path.with_stem("copy"))
    return path.with_stem("copy").read_bytes().decode()


@pytest.mark.parametrize(
    "name",
    ["ai-toolkit.yaml", "sd-scripts.toml", "kohya-ss-window.json", "fluxgym.sh"],
)
def test_a_copy_in_another_folder_fits_as_it_is(fit, folder, tmp_path, monkeypatch, name):
    monkeypatch.chdir(folder)
    job, copy = folder / name, tmp_path / name
    before = b"\xef\xbb\xbf" + job.read_bytes().replace(b"\n", b"\r\n")
    job.write_bytes(before)
    status, said = fit(job, "--output", copy)
    assert status == 0 and "once you set" in said and job.read_bytes() == before
    monkeypatch.chdir(tmp_path)
    needs = said.partition("It then ")[2].partition("allowances")[0]
    assert f"as it is. It {needs}" in fit(copy)[1]
    after = copy.read_bytes()
    assert after.startswith(before[:20]) and after.count(b"\n") == after.count(b"\r\n")
    assert after.count(b"#") == before.count(b"#")


def test_a_scripts_advice_is_flags_with_their_line(fit, folder):
    said = fit(folder / "fluxgym.sh")[1]
    assert "these flags in the command at fluxgym.sh:6:" in said
    assert "(now at fluxgym.sh:19): --blocks_to_swap " in said


SWAP, OFF = {"blocks_to_swap": 9}, {"cpu_offload_checkpointing": False}


@pytest.mark.parametrize(
    ("name", "before", "edits", "after"),
    [
        ("a.sh", "RUN | tee log # go\n", SWAP, "RUN --blocks_to_swap 9 | tee log # go\n"),
        ("a.sh", "RUN \\\n\t--sdpa \\\n", SWAP, "RUN \\\n\t--sdpa \\\n\t--blocks_to_swap 9 \\\n"),
        ("a.sh", 'N=2\nRUN --blocks_to_swap="$N"', SWAP, 'N=9\nRUN --blocks_to_swap="$N"'),
        (
            "a.sh",
            "N=2\nRUN --blocks_to_swap $N --network_dim $N",
            SWAP,
            "N=2\nRUN --network_dim $N --blocks_to_swap 9",
        ),
        ("a.sh", "RUN \\\n  --cpu_offload_checkpointing\nls", OFF, "RUN\nls"),
        ("a.sh", 'A="--sdpa --cpu_offload_checkpointing"\nRUN $A', OFF, 'A="--sdpa"\nRUN $A'),
        (
            "a.sh",
            'RUN --t5xxl "$M/a b/t5.sft"',
            {"t5xxl": "$M/a b/8.sft"},
            'RUN --t5xxl "$M/a b/8.sft"',
        ),
        (
            "a.sh",
            "RUN\nRUN --seed 2",
            SWAP,
            "RUN --blocks_to_swap 9\nRUN --seed 2 --blocks_to_swap 9",
        ),
        (
            "a.bat",
            'RUN --sample_prompts "%D%\\a b" ^\r\n --sdpa',
            {"sample_prompts": ""},
            "RUN ^\r\n --sdpa",
        ),
        (
            "a.ps1",
            '$a = @("--sdpa",\n "--cpu_offload_checkpointing")\nRUN $a',
            OFF,
            '$a = @("--sdpa")\nRUN $a',
        ),
        (
            "a.ps1",
            '$a = @()\n[void]$a.Add("--cpu_offload_checkpointing")\nRUN $a',
            {**OFF, "optimizer_args": ["a=1", "b=2,3"]},
            "$a = @()\nRUN $a --optimizer_args a=1 'b=2,3'",
        ),
    ],
)
def test_a_flag_is_changed_where_it_is_written(tmp_path, name, before, edits, after):
    got = edited(tmp_path / name, before.replace("RUN", RUN), edits)
    assert got == after.replace("RUN", RUN)


def test_the_caching_command_gets_the_text_encoders_flag_too(folder):
    text = (folder / "musubi-tuner.bat").read_text()
    assert edited(folder / "a.bat", text, {"fp8_t5": True}).count(" --fp8_t5") == 2


def test_config_env_is_changed_as_simpletuner_reads_it(folder):
    text = (folder / "simpletuner.env").read_text()
    edits = {"optimizer": "bnb-adamw8bit", "lora_rank": 8, "quantize_via": "cpu", "ramtorch": True}
    added = 'export QUANTIZE_VIA=cpu\nexport TRAINER_EXTRA_ARGS+=" --ramtorch=true"\n'
    changed = text.replace("adamw_bf16", "bnb-adamw8bit").replace("rank=16", "rank=8")
    assert edited(folder / "a.env", text, edits) == changed + added


def test_what_only_the_config_file_can_turn_off_is_changed_in_a_copy_of_that(tmp_path):
    (tmp_path / "base.toml").write_text("[a]\ncpu_offload_checkpointing = true  # slow\n")
    got = edited(tmp_path / "a.sh", f"{RUN} --config_file jobs/base.toml", {**OFF, **SWAP})
    assert got == f"{RUN} --config_file jobs/copy-base.toml --blocks_to_swap 9"
    assert (tmp_path / "copy-base.toml").read_text().endswith("= false  # slow\n")
    assert "true" in (tmp_path / "base.toml").read_text()


def test_a_copy_that_would_read_otherwise_is_not_written(tmp_path):
    text = f"N=2\n[ $N = 9 ] && MORE=--fp8_base\n{RUN} --blocks_to_swap $N $MORE"
    with pytest.raises(PlanError, match="no copy was written"):
        edited(tmp_path / "a.sh", text, SWAP)
    assert not (tmp_path / "copy.sh").exists()


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.yaml", "a:\n  b: 1  # one\nz: 2\n", "a:\n  b: 1  # one\n  c: true\nz: 2\n"),
        ("a.yaml", "a:\n  d:\n    - 1\n", "a:\n  c: true\n  d:\n    - 1\n"),
        ("a.yaml", "a:\nz: {}\n", 'a: {"c": true}\nz: {}\n'),
        ("a.yaml", "a: {c: &x 'no'}", "a: {c: &x true}"),
        ("a.json", '{"a": {}}', '{"a": {"c": true}}'),
        ("a.json", '{\n\t"z": 1\n}', '{\n\t"z": 1,\n\t"a": {"c": true}\n}'),
    ],
)
def test_a_key_goes_into_its_section(tmp_path, name, before, after):
    for encoding in ("utf-8", "utf-16"):
        got = editing.with_values(tmp_path / name, before.encode(encoding), {("a", "c"): True})
        assert got == after.encode(encoding)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("sd-scripts.toml", "not replaced"),
        ("link.toml", "not replaced"),
        ("sd-scripts-dataset.toml", "not replaced"),
        ("copy.yaml", "end its name in .toml"),
        ("gone/copy.toml", "cannot be written"),
    ],
)
def test_no_input_is_written_over(fit, folder, target, message):
    os.link(folder / "sd-scripts.toml", folder / "link.toml")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    status, said = fit(folder / "sd-scripts.toml", "--output", folder / target)
    assert status == 2 and message in said
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
