"""The kohya_ss window's JSON and SimpleTuner's config.env give what their programs would."""

import json

import pytest

from placement import Plan, PlanError
from placement.formats import files
from placement.jobs import known, models

WINDOW = {"max_resolution": "768,768", "mixed_precision": "bf16", "sdxl": False}
LORA = {**WINDOW, "LoRA_type": "Standard", "network_dim": 8}
ENV = "export MODEL_TYPE='lora'\nexport MODEL_NAME=\"black-forest-labs/FLUX.1-dev\"\n"


@pytest.fixture
def read(tmp_path):
    def read(base, **keys):
        path = tmp_path / "saved.json"
        path.write_text(json.dumps({**base, **keys}, indent=1))
        return known.read_job(path, *files.read_file(path), None, models.shipped_facts)

    return read


@pytest.mark.parametrize(
    ("keys", "script"),
    [
        (LORA, "train_network"),
        ({**LORA, "sdxl": True, "flux1_checkbox": True}, "sdxl_train_network"),
        ({**LORA, "LoRA_type": "Flux1", "flux1_checkbox": True}, "flux_train_network"),
        (WINDOW, "train_db"),
        ({**WINDOW, "sdxl_checkbox": True, "image_folder": ""}, "sdxl_train"),
        ({**WINDOW, "use_latent_files": "Yes"}, "fine_tune"),
        ({**WINDOW, "sdxl": True, "token_string": "sks"}, "sdxl_train_textual_inversion"),
    ],
)
def test_the_tab_and_the_boxes_choose_the_script(read, keys, script):
    job = read(keys)
    assert (job.settings.script, job.data["workload"]["resolution"]) == (script, 768)


def test_lycoris_gets_its_arguments(read):
    keys = {"LyCORIS_preset": "attn-mlp", "factor": 6.0, "conv_dim": 4, "dora_wd": False}
    options = read(LORA, LoRA_type="LyCORIS/LoKr", **keys).settings.data
    assert options["network_module"] == "lycoris.kohya"
    assert options["network_args"] == ["preset=attn-mlp", "algo=lokr", "conv_dim=4", "factor=6"]


def test_another_models_settings_count_for_nothing(read):
    others = {"blocks_to_swap": 9, "ae": "ae.sft", "flux1_cache_text_encoder_outputs": True}
    assert read(LORA, sdxl=True, **others).data == read(LORA, sdxl=True).data


def test_learning_rates_say_what_learns_and_additional_parameters_win(read):
    assert read(LORA).data["flags"]["train_text_encoder"]
    assert not read(LORA, text_encoder_lr=0).data["flags"]["train_text_encoder"]
    job = read(LORA, additional_parameters='--network_dim="32" --network_train_unet_only')
    assert job.data["workload"]["lora_rank"] == 32 and not job.data["flags"]["train_text_encoder"]


def test_the_windows_own_prompts_size_the_samples(read):
    job = read(LORA, sample_every_n_steps=100, sample_prompts="a fox\na hen --w 640 --h 896")
    assert job.data["workload"]["sample_resolution"] == [896, 640]
    assert "not found" not in " ".join(job.notes)


@pytest.mark.parametrize(
    ("edits", "texts"),
    [
        ({"cache_text_encoder_outputs": True}, ['"sdxl_cache_text_encoder_outputs": true']),
        ({"network_train_unet_only": True}, ['"text_encoder_lr": 0']),
        ({"optimizer_args": ["a=1", "b=2"]}, ['"optimizer_args": "a=1 b=2"']),
        ({"sample_prompts": ""}, ['"sample_every_n_steps": 0']),
        ({"lowram": False}, ['"additional_parameters": "--seed 1"']),
    ],
)
def test_advice_names_the_windows_own_keys(read, edits, texts):
    job = read(LORA, sdxl=True, sample_every_n_steps=9, additional_parameters="--lowram --seed 1")
    assert [line.text for line in job.form.lines(job.settings, *edits, edits)] == texts


def test_config_env_has_variables_and_extra_options(tmp_path):
    extra = 'TRAINER_EXTRA_ARGS="--lora_rank=4"\nTRAINER_EXTRA_ARGS+=" --train_batch_size 3"'
    (tmp_path / "config.env").write_text(f"{ENV}export FLUX=true\nTRAIN_BATCH_SIZE=2\n{extra}")
    plan = Plan.load(tmp_path / "config.env")
    assert (plan.model, plan.workload.lora_rank, plan.workload.batch_size) == ("flux1-dev", 4, 3)


def test_config_json_wins_over_the_config_env_beside_it(tmp_path):
    (tmp_path / "config.env").write_text(f"{ENV}MODEL_FAMILY=flux\nTRAINING_NUM_PROCESSES=2")
    (tmp_path / "config.json").write_text('{"model_family": "sdxl", "model_type": "lora"}')
    plan = Plan.load(tmp_path / "config.env")
    assert (plan.model, plan.workload.processes) == ("sdxl", 2)
    assert plan == Plan.load(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENV, "needs MODEL_FAMILY"),
        ("export TRAINING_NUM_PROCESSES=1", "holds no SimpleTuner job"),
        (f"{ENV}MODEL_FAMILY=flux\nRESOLUTION = 512", "env:4: write RESOLUTION=VALUE"),
        (f"{ENV}MODEL_FAMILY=flux\nTRAIN_BATCH_SIZE=$N", "env:4: TRAIN_BATCH_SIZE cannot be"),
    ],
)
def test_a_config_env_that_cannot_be_read_is_refused_by_its_cause(tmp_path, text, message):
    (tmp_path / "config.env").write_text(text)
    with pytest.raises(PlanError, match=message):
        Plan.load(tmp_path / "config.env")
