import pytest

from placement import Plan, PlanError


@pytest.mark.parametrize(
    ("preset", "keys", "cause"),
    [
        ("flux-lora", {"workload": {"quantize": {"transformer": "fp8"}}}, "torchao"),
        ("flux-lora", {"workload": {"quantize": {"unet": "int8"}}}, "int8"),
        ("qwen-image-lora-12gb", {}, "disk_blocks"),
        ("flux-full", {"workload": {"optimizer": "prodigy"}}, "prodigy couples"),
    ],
)
def test_what_cannot_be_sharded_is_refused_as_the_plan_is_read(preset, keys, cause):
    with pytest.raises(PlanError, match=f"`parallel: shard` cannot be used.*{cause}"):
        Plan.load(preset, parallel="shard", **keys)
    assert Plan.load(preset, parallel="DDP", **keys).parallel == "replicate"
