import pytest
import simdev
import torch
from support import allocated, devices_of, hooks_on, plan, same_bits, step, trio, values_of

from placement import Placer, StateError


def test_close_leaves_plain_modules_and_only_the_guards_of_released_ones(sim):
    parts, forward = trio()
    saved = {key: value.clone() for key, value in parts["text_encoder"].state_dict().items()}
    train = {
        "unet": {"stream_blocks": 4, "offload_activations": True},
        "text_encoder": {"device": "released"},
        "vae": {"device": "accelerator"},
    }
    empty, pinned = allocated(), simdev.pinned_bytes()
    chosen = plan(sim, phases={"train": train})
    placer = Placer(parts, chosen, loaders={"text_encoder": lambda: saved})
    for phase in ("train", "unload", "train"):
        placer.apply(phase)
    optimizer = torch.optim.AdamW(placer.trainable_parameters())
    placer.attach(optimizer)
    step(parts["unet"], forward, sim, optimizer)
    whole = {name: parts[name] for name in ("unet", "vae")}
    expected = values_of(whole)
    for _ in range(2):
        placer.close()
    assert same_bits(values_of(whole), expected) and placer.check() == []
    assert (devices_of(parts["unet"]), devices_of(parts["vae"])) == ({"cpu"}, {"sim"})
    assert hooks_on(parts["unet"]) == len(optimizer._optimizer_step_pre_hooks) == 0
    step(parts["unet"], forward, "cpu", optimizer)
    with pytest.raises(StateError, match="is released"):
        parts["text_encoder"](torch.ones(1, 2, dtype=int))
    assert same_bits(dict(parts["text_encoder"].state_dict()), saved)
    unet = parts["unet"]
    assert {type(weight) for weight in unet.parameters()} == {torch.nn.Parameter}
    assert not any("_apply" in vars(module) for module in unet.modules())
    del unet
    del optimizer, whole, parts["unet"], placer.components["unet"]
    assert allocated() > empty and simdev.pinned_bytes() == pinned  # The VAE's copy is gone.
