"""For each trainer's sample job: what `fit` advises, once typed into the file, makes it fit."""

import json
import re
import shutil

import pytest
import yaml
from support import ROOT

from placement import Plan, PlanError, cli
from placement.cli import main
from placement.search import plans

SAMPLES = ROOT / "examples" / "jobs"
JOBS = {
    "ai-toolkit": "ai-toolkit.yaml",
    "sd-scripts": "sd-scripts.toml",
    "musubi-tuner": "musubi-tuner.toml",
    "OneTrainer": "onetrainer.json",
    "SimpleTuner": "simpletuner.json",
}
GIB = 1 << 30


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "jobs")


@pytest.fixture
def ask(capsys):
    def ask(command, file, *arguments):
        status = main([command, str(file), *arguments])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in arguments else printed

    return ask


def type_in(file, lines):
    """Change the file as its user would, going by the text of each line alone."""
    text = file.read_text()
    if file.suffix == ".toml":
        for line in lines:
            old = rf"^{re.escape(line.partition(' = ')[0])} *=.*\n"
            text = f"{line}\n" + re.sub(old, "", text, flags=re.M)
        file.write_text(text)
        return
    data = yaml.safe_load(text)
    for line in lines:
        [(key, value)] = yaml.safe_load(line).items()
        section = data["config"]["process"][0] if "job" in data else data
        *sections, last = [
            int(part) if part.isdigit() else part for part in re.findall(r"[\w-]+", key)
        ]
        for name in sections:
            section = section[name] if isinstance(name, int) else section.setdefault(name, {})
        section[last] = value
    file.write_text(json.dumps(data))


@pytest.mark.parametrize("card", ["12GB", "16GB"])
@pytest.mark.parametrize("trainer", JOBS)
def test_the_advice_gives_a_job_that_fits(ask, folder, trainer, card):
    file = folder / JOBS[trainer]
    before = file.read_bytes()
    assert ask("plan", file, "--budget", "12GB")[0] == 1
    status, fitted = ask("fit", file, "--budget", card, "--json")
    job = fitted["job"]
    assert (status, job["trainer"], job["fits"], file.read_bytes()) == (0, trainer, True, before)

    type_in(file, [line["text"] for line in job["lines"]])
    status, planned = ask("plan", file, "--budget", card, "--json")
    memories = [phase["memory"] for phase in planned["phases"].values()]
    needs = max(memory["peak"] + memory["allowance"] for memory in memories)
    assert (status, planned["fits"]) == (0, True)
    assert needs == pytest.approx(job["needs"], abs=GIB / 100)
    assert ask("fit", file, "--budget", card, "--json")[1]["job"]["lines"] == []


def test_the_quantised_choice_fits_too_and_is_much_faster(ask, folder):
    file, machine = folder / JOBS["OneTrainer"], ["--card=5070", "--link-speed=3.0x8", "--json"]
    fitted = ask("fit", file, *machine)[1]
    other = fitted["job"]["quantised"]
    type_in(file, [line["text"] for line in other["lines"]])
    status, planned = ask("plan", file, *machine)
    before, after = (result["phases"]["train"]["cost"] for result in (fitted, planned))
    assert (status, after["upload_bytes"]) == (0, other["upload_bytes"])
    assert before["seconds"]["expected"] / after["seconds"]["expected"] == other["speedup"] >= 1.5


def test_a_job_that_cannot_fit_is_told_the_largest_size_that_can(ask, folder):
    file, card = folder / JOBS["sd-scripts"], ["--budget=12GB", "--json"]
    status, fitted = ask("fit", file, *card, "--set=workload.batch_size=16")
    (batch,) = [change for change in fitted["job"]["smaller"] if list(change) == ["batch_size"]]
    sizes = [f"--set=workload.batch_size={batch['batch_size'] + more}" for more in (0, 1)]
    assert [status, *(ask("fit", file, *card, size)[0] for size in sizes)] == [1, 0, 1]


def test_the_preset_streams_where_the_trainer_can_only_quantise(ask, folder):
    file = folder / JOBS["ai-toolkit"]
    file.write_text(re.sub(r"qwen_image\n.*", "flux", file.read_text()))
    fitted = ask("fit", file, "--budget", "16GB", "--json", "--preset")[1]
    assert 'model.qtype: "uint4"' in [line["text"] for line in fitted["job"]["lines"]]
    assert fitted["preset"]["workload"]["quantize"]["unet"] == "fp8"
    assert fitted["changes"] and not fitted["job"]["fits"]


def test_the_lines_begin_the_output_and_the_page(ask, folder):
    page = folder / "page.html"
    printed = ask("fit", folder / JOBS["sd-scripts"], "--budget", "12GB", "--html", str(page))[1]
    assert printed.out.startswith("This sd-scripts job fits") and "#" not in printed.out
    assert "\n    blocks_to_swap = " in printed.out and "version: 1" not in printed.out
    assert "blocks_to_swap = " in page.read_text().partition("<h2>")[0]


def test_the_answer_names_what_was_set_outside_the_file(ask, folder):
    arguments = ["--budget", "12GB", "--model", "flux1-dev", "--set", "workload.resolution=512"]
    job = ask("fit", folder / JOBS["sd-scripts"], *arguments, "--json")[1]["job"]
    assert job["overridden"] == ["workload.resolution"]
    assert "workload.resolution" in ask("fit", folder / JOBS["sd-scripts"], *arguments)[1].out


@pytest.mark.parametrize("trainer", JOBS)
def test_it_says_when_the_trainers_settings_are_not_enough(ask, folder, trainer):
    page = folder / "page.html"
    status, printed = ask("fit", folder / JOBS[trainer], "--budget", "2GB", "--html", str(page))
    assert status == 1 and "not enough" not in printed.err
    for text in (printed.out, page.read_text()):
        assert f"that {trainer} has for saving memory are not enough" in text
        assert re.search(r"train is [\d.]+ GiB over on the device", text)


def test_a_job_gets_its_answer_where_no_preset_fits(ask, folder):
    status, fitted = ask("fit", folder / JOBS["sd-scripts"], "--budget=2GB", "--json", "--preset")
    assert (status, fitted["preset"], fitted["job"]["fits"]) == (1, None, False)


def test_a_job_that_fits_needs_no_preset_that_does(ask, folder, monkeypatch):
    file = folder / JOBS["sd-scripts"]
    monkeypatch.setattr(cli, "fitted_preset", lambda *_: None)
    status, printed = ask("fit", file, "--budget", "12GB", "--preset")
    assert (status, printed.err) == (0, "") and "There is no preset" in printed.out
    assert printed.out.startswith("This sd-scripts job fits")


def test_no_preset_is_looked_for_unless_it_is_asked_for(ask, folder, monkeypatch):
    monkeypatch.delattr(plans, "search_for")
    status, fitted = ask("fit", folder / JOBS["sd-scripts"], "--budget", "12GB", "--json")
    assert status == 0 and fitted["fits"] and "preset" not in fitted
    assert fitted["phases"]["train"]["components"]["transformer"]["stream_blocks"]


def test_the_nearest_lines_mend_every_phase_that_can_be_mended(ask, folder):
    file = folder / JOBS["ai-toolkit"]
    file.write_text(re.sub(r"qwen_image\n.*", "flux_kontext", file.read_text()))
    job = ask("fit", file, "--budget", "16GB", "--json")[1]["job"]
    type_in(file, [line["text"] for line in job["lines"]])
    phases = ask("plan", file, "--budget", "16GB", "--json")[1]["phases"]
    assert [name for name, phase in phases.items() if not phase["fits"]] == ["load"]


@pytest.mark.parametrize(
    ("pasted", "note"),
    [
        ('"transformer.offload_fraction": 0.7,', "job.json:1: 'transformer.offload_fraction' does"),
        ("dataloader_threads: 1,", "not valid JSON"),
    ],
)
def test_advice_that_was_typed_in_wrongly_is_pointed_out(ask, folder, pasted, note):
    file = folder / "job.json"
    file.write_text((folder / JOBS["OneTrainer"]).read_text().replace("{", "{" + pasted, 1))
    (found,) = [n for n in ask("plan", file, "--json")[1]["notes"] if n.startswith("Mend this:")]
    assert note in found


@pytest.mark.parametrize("trainer", JOBS)
def test_a_job_saved_on_windows_reads_as_the_clean_one(folder, trainer):
    clean = Plan.load(folder / JOBS[trainer])
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert Plan.load(folder / JOBS[trainer]).to_dict() == clean.to_dict()


@pytest.mark.parametrize("trainer", ["sd-scripts", "musubi-tuner", "SimpleTuner"])
def test_a_missing_dataset_file_is_named(ask, folder, trainer):
    file = folder / JOBS[trainer]
    dataset = file.with_stem(f"{file.stem}-dataset")
    dataset.unlink()
    notes = ask("plan", file, "--json")[1]["notes"]
    assert any(note.startswith("Assumed:") and dataset.name in note for note in notes)


@pytest.mark.parametrize("trainer", ["sd-scripts", "musubi-tuner", "SimpleTuner"])
def test_an_empty_dataset_file_is_refused(ask, folder, trainer):
    file = folder / JOBS[trainer]
    dataset = file.with_stem(f"{file.stem}-dataset")
    dataset.write_text("")
    status, printed = ask("plan", file)
    assert status == 2 and f"{dataset.name} is empty" in printed.err


def test_text_from_a_job_stays_text(ask, folder):
    file = folder / JOBS["ai-toolkit"]
    name = json.dumps("<script>\x1b[2J\nflags: {}")
    file.write_text(file.read_text().replace("harbour-style", name).replace("adamw8bit", name))
    assert "\x1b" not in ask("fit", file, "--budget=80GB")[1].out
    printed = ask("fit", file, "--budget=80GB", "--preset", "--html", f"{folder}/page.html")[1].out
    assert "\x1b" not in printed and yaml.safe_load(printed)["flags"]["train_lora"]
    page = (folder / "page.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("job.toml", "#" * 300_000, "larger than the limit of 256 KiB"),
        ("job.json", " " * 300_000, "larger than the limit of 256 KiB"),
        ("job.toml", "a = " + "[" * 5000 + "]" * 5000, "nested deeper than the limit"),
        ("job.toml", "a" + ".a" * 50_000 + " = 1", "nested deeper than the limit"),
        ("job.json", "[" * 5000 + "]" * 5000, "nested deeper than the limit"),
        ("job.toml", 'a = 1\nb = "C:\\Users"', r"job.toml:2: .* Windows path in single quotes"),
        ("job.toml", "[tool]\na = 1\n[b]\n[c]", "unknown format"),
        ("job.toml", "pipeline_stages = 1\n[model]\ntype = 'wan'", "a job for diffusion-pipe"),
        ("job.yaml", "model_name: flux-dev\ndata_config: {}", "a job for x-flux"),
        ("job.yaml", "distributed_type: FSDP", "these are accelerate's settings"),
        ("job.toml", "a = 1\nb =\xa02", "Line 2 .* a no-break space"),
        (
            "job.yaml",
            "job:\xa0extension\nconfig:\n  name: a",
            "job.yaml:2: .* Line 1 .* a no-break space",
        ),
        ("job.yaml", "a: 'b\xa0c'\nd: [", "job.yaml:2: while parsing"),
        ("job.toml", "```toml\na = 1\n```", "Line 1 .* a line of ```"),
        ("job.json", '// saved\n{\n"a": 1}', "Line 1 .* no such comments"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_cannot_be_read_is_refused_by_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(PlanError, match=message):
        Plan.load(tmp_path / name)
