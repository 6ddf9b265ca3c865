"""Launch scripts are read as text, and what cannot be worked out is named."""

import textwrap
import time

import pytest
from support import ROOT

from placement import Plan, PlanError
from placement.plan.plan import config_of

SAMPLES = ROOT / "examples" / "jobs"
XL = "--pretrained_model_name_or_path xl.safetensors --network_module networks.lora --sdpa"
RUN = f"accelerate launch sdxl_train_network.py {XL} --resolution 1024"
KREA = "krea2_train_network.py --dit k.safetensors --network_module networks.lora_krea2"


@pytest.fixture
def load(tmp_path):
    def load(name, text):
        content = textwrap.dedent(text).lstrip().encode() if isinstance(text, str) else text
        (tmp_path / name).write_bytes(content)
        return Plan.load(tmp_path / name)

    return load


def notes(plan):
    return " ".join(config_of(plan).document.notes)


def sizes(plan):
    workload = plan.to_dict()["workload"]
    return plan.model, workload["batch_size"], workload["lora_rank"], workload["optimizer"]


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("fluxgym.sh", ("flux1-dev", 1, 16, "adamw8bit")),
        ("musubi-tuner.bat", ("wan21-t2v-14b", 1, 16, "adamw8bit")),
        ("sd-scripts.ps1", ("sdxl", 4, 16, "adamw8bit")),
        ("kohya-ss-window.json", ("flux1-dev", 1, 16, "adamw8bit")),
        ("simpletuner.env", ("flux1-dev", 1, 16, "adamw_bf16")),
    ],
)
def test_each_form_is_read_however_it_was_saved(load, tmp_path, name, want):
    for dataset in SAMPLES.glob("*-dataset.*"):
        (tmp_path / dataset.name).write_bytes(dataset.read_bytes())
    content = (SAMPLES / name).read_bytes()
    clean = load(name, content)
    assert sizes(clean) == want and "was not found" not in notes(clean)
    assert load(name, b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n").rstrip()) == clean
    assert load(name, content.replace(b"\n", b"  \n")) == clean
    assert Plan.from_dict({"extends": str(tmp_path / name)}) == clean


def test_the_window_reads_as_the_same_options_in_a_file_do():
    toml, window = (Plan.load(SAMPLES / n) for n in ("sd-scripts.toml", "kohya-ss-window.json"))
    assert (toml.workload, toml.flags) == (window.workload, window.flags)


RANK_8 = {
    "equals.sh": f"{RUN} --network_dim=4 --Network-Dim='8'  # --network_dim 2",
    "default.sh": f'D=${{RANK:-8}}\nD=${{D:-2}} && {RUN} \\\n --network_dim "$D" "$@" 2>&1 | tee a',
    "array.sh": f'A=()\nA+=(\n --network_dim # the rank\n "8"\n)\n{RUN} "${{A[@]}}"',
    "text.sh": f'C="{RUN}"\nC="$C --network_dim \\"8\\""\necho $C\neval "$C"',
    "if.sh": f"""
        BIG=0
        if [ "$BIG" = 1 ]; then D=64; elif [[ -z $X && $BIG -lt 1 ]]; then D=8; else D=2; fi
        [ -f last.safetensors ] && MORE="--resume last"
        {RUN} --network_dim $D $MORE""",
    "case.sh": f"""
        while [[ $# -gt 0 ]]; do case $1 in --dim) SIZE=$2; shift;; esac; done
        case "${{SIZE:-small}}" in big|huge) D=64 ;; s*) D=8 ;; *) exit 1 ;; esac
        {RUN} --network_dim $D""",
    "function.sh": f"train() {{\n {RUN} --network_dim $1 --seed $2\n}}\ntrain 8 1; train 8 2",
    "loop.sh": f"for lr in 1 2; do\n D=8\n {RUN} --network_dim $D --learning_rate $lr\ndone",
    "document.sh": f"cat > a.txt <<'END'\nit's {RUN}\nEND\n{RUN} --network_dim 8\nexit\n{RUN}",
    "set.bat": f'@echo off\nrem {RUN}\nSET "d=8"\ncall {RUN}^\n --network_dim %D% > "a b.log"',
    "if.cmd": f"""
        set BIG=no
        if /i "%BIG%"=="YES" ( set D=64 ) else (
          set "D=8"
        )
        if exist last set MORE=--resume "a b"
        {RUN} --network_dim !D! %MORE%""",
    "goto.bat": f"set D=8\ngoto run\nset D=2\n:run\n{RUN} --network_dim %D%\ngoto :eof\n{RUN}",
    "list.ps1": f"""
        <# {RUN} #>
        $Rank = 8; $big = $false; $mode = "Plain"
        $more = [System.Collections.ArrayList]::new()
        if ($big -or $mode -ilike "huge*") {{ $rank = 64 }}
        elseif (-not $big) {{ [void]$more.Add("--network_dim=" + $rank) }}
        if (Test-Path last) {{ $more.Add("--resume=$(Get-Item last)") | Out-Null }}
        & {RUN} `
          $more""",
    "splat.ps1": f"param([int]$D = 8)\n$a = @(\n '--network_dim', $D,\n '--seed', 1\n)\n{RUN} @a",
    "pasted.txt": f"```\n$ {RUN}\n--network_dim 8\n```",
    "pasted": rf"(venv) C:\kohya>{RUN} --output_dir C:\it's\ --network_dim 8",
    "windows.sh": f"{RUN} ^\n --network_dim 8",
    "module.sh": f"uv run python -m sdxl_train_network {XL} --network_dim 8",
    "cp949.bat": f"rem \xb4\xd9\n{RUN} --network_dim 8".encode("latin-1"),
}


@pytest.mark.parametrize("name", RANK_8)
def test_variables_and_conditions_are_worked_out(load, name):
    plan = load(name, RANK_8[name])
    assert (plan.model, plan.workload.lora_rank) == ("sdxl", 8)
    assert "belongs to no option" not in notes(plan)


LONG = "a" * 1000
REFUSED = {
    "unset.sh": (f"\n{RUN} \\\n --network_dim $D", r"sh:2: --network_dim .* never sets \$D"),
    "command.sh": (f"D=$(cat rank)\n{RUN} --network_dim $D", r"sh:2: .*cat rank.* in line 1"),
    "options.sh": (f"{RUN} `cat flags`", "sh:1: some options cannot be worked out"),
    "if.sh": (f'[ -f a ] && A="--fp8_base"\n{RUN} $A', "--fp8_base .* condition or loop in line 1"),
    "loop.sh": (f"for d in 8 16; do {RUN} --network_dim $d; done", "the loop in line 1"),
    "two.sh": (f"{RUN}\n{RUN} --network_dim 8", "sh:2: .* other settings than .*two.sh:1"),
    "cut.sh": (f"{RUN} \\\n# --seed 1 \\\n --network_dim 8", "sh:3: .* cut off, .* in line 1"),
    "source.sh": (f"source my.sh\n{RUN} --network_dim $D", "may be set in my.sh"),
    "config.sh": (f"{RUN} --config_file gone", "'gone.toml' .* was not found"),
    "dash.txt": (f"{RUN} \u2013fp8_base", "a dash from a web page"),
    "quote.sh": (f'{RUN}\necho "done', 'sh:2: this " is never closed'),
    "ask.bat": (f"set /p D=Rank?\n{RUN} --network_dim %D%", "bat:2: .* `set` in line 1"),
    "menu.bat": (
        f"set D=4\nif exist a goto run\nset D=8\n:run\n{RUN} --network_dim %D%",
        "bat:5: .* condition or loop in line 2",
    ),
    "ask.ps1": (f"$d = Read-Host 'Rank'\n{RUN} --network_dim $d", "ps1:2: .*Read-Host"),
    "notepad.ps1": (RUN.encode("utf-16"), "as UTF-16 does"),
    "notepad.txt": (RUN.encode("utf-16"), "as UTF-16 does"),
    "empty.sh": ("", "is empty"),
    "other.sh": ("#!/bin/sh\nls: -l", "no training command was found"),
    "cache.sh": ("python wan_cache_latents.py --dataset_config a.toml", "only fills a cache"),
    "pipe.sh": ("deepspeed train.py --deepspeed --config a.toml", "starts diffusion-pipe, which"),
    "example.sh": ("accelerate launch train_dreambooth_lora.py --rank 4", "diffusers' example"),
    "own.sh": ("python mine.py --rank 4", "starts 'mine.py', which placement does not read"),
    "large.sh": ("#" * 300_000, "larger than the limit"),
    "doubling.sh": (f"A={LONG}\n" + "A=$A$A\n" * 60, "past the limit"),
    "doubling.bat": (f"set A={LONG}\n" + "set A=%A%%A%\n" * 60, "past the limit"),
    "doubling.ps1": (f"$a = '{LONG}'\n" + '$a = "$a$a"\n' * 60, "past the limit"),
    "calls.sh": ("f() { f; }\nf", "deeper than the limit"),
    "self.sh": (". ./self.sh", "deeper than the limit"),
    "deep.ps1": ("(" * 5000, "deeper than the limit"),
    "deep.bat": ("if a==a " * 5000, "deeper than the limit"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_decides_memory_and_cannot_be_worked_out_is_named(load, name):
    text, message = REFUSED[name]
    start = time.process_time()
    with pytest.raises(PlanError, match=message):
        load(name, text)
    assert time.process_time() - start < 3


def test_nothing_is_run_and_what_decides_no_memory_is_no_error(load, tmp_path):
    ran = tmp_path / "ran"
    text = f"touch {ran}\nNAME=$(touch {ran})\n{RUN} --output_name $NAME --seed $SEED --sdpa $MORE"
    assert "$MORE holds no options" in notes(load("train.sh", text)) and not ran.exists()


def test_flags_win_over_the_config_file_and_variables_come_from_a_file_beside(load, tmp_path):
    (tmp_path / "base.toml").write_text("[network]\nnetwork_dim = 64\ntrain_batch_size = 3")
    (tmp_path / "my.sh").write_text("RANK=8")
    text = (
        f'HERE=$(dirname "$0")\n. $HERE/my.sh\n{RUN} --config_file $HERE/base --network_dim $RANK'
    )
    assert sizes(load("train.sh", text))[1:3] == (3, 8)


def test_an_option_may_have_several_values(load):
    plan = load("a.sh", f'{RUN} --optimizer_args "beta1=0.9" weight_decay=$DECAY --network_dim 8')
    assert "beta1" in notes(plan) and plan.workload.lora_rank == 8


def test_only_musubi_tuner_takes_the_launchers_precision(load):
    launch = "accelerate launch --mixed_precision fp16"
    assert load("a.sh", f"{launch} {KREA}").workload.autocast == "fp16"
    ignored = load("a.sh", f"{launch} sdxl_train_network.py {XL}")
    assert ignored.dtypes["frozen"] == "fp32" and "computes in fp32" in notes(ignored)
    mended = load("a.sh", f"{launch} sdxl_train_network.py {XL} --fp8_base")
    assert mended.workload.autocast == "fp16" and "stops without its own" in notes(mended)


def test_a_script_that_starts_ai_toolkit_leads_to_its_job(load, tmp_path):
    (tmp_path / "mine.yaml").write_bytes((SAMPLES / "ai-toolkit.yaml").read_bytes())
    plan = load("a.sh", "accelerate launch --num_processes 2 run.py config/mine.yaml")
    assert (plan.model, plan.workload.processes) == ("qwen-image", 2)


def test_a_preset_needs_no_suffix(load):
    assert load("mine", "extends: sdxl-lora\ndescription: for train.py --fast").model == "sdxl"
