"""What ordinary training scripts do, each as a function of a run that is in `train`.

None knows of `placement`, apart from `run.phase`. What a habit returns is compared with what it
returns in plain PyTorch, and so are the weights that it leaves. `refused` names the kinds of plan
that may stop it instead.
"""

import copy
import io
import pickle

import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel
from diffusers.training_utils import EMAModel, cast_training_params
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from torch.optim.swa_utils import AveragedModel
from transformers import CLIPTextModel

HABITS = {}
IN_BACKWARD = ("in backward", "streamed in backward")
STREAMED_LEARNERS = ("streamed learners", "streamed in backward")


def habit(refused=(), only=None):
    """`only` is "lora" or "full", for a habit that makes sense in one of them."""

    def register(function):
        HABITS[function.__name__] = function
        function.refused, function.only = refused, only
        return function

    return register


def snapshot(module):
    return {key: value.cpu() for key, value in module.state_dict().items()}


# Keeping and reading weights.


@habit()
def keeps_the_best_weights(run):
    run.step()
    by_key = snapshot(run.model)
    by_data = [p.data.to("cpu") for p in run.model.parameters()]
    by_row = [p.detach()[:1].float().cpu() for p in run.model.parameters()]
    run.step()
    return by_key, by_data, by_row


@habit()
def keeps_them_by_moving_the_model(run):
    run.step()
    kept = run.model.cpu().state_dict()
    run.model.to(run.device)
    run.step()
    return kept


@habit()
def goes_back_to_an_earlier_step(run):
    run.step()
    weights, state = copy.deepcopy((run.model.state_dict(), run.optimizer.state_dict()))
    run.step()
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(state)
    run.step()


@habit()
def keeps_the_optimizers_moments(run):
    run.step()
    kept = {n: state["exp_avg"].cpu() for n, state in run.optimizer.state_dict()["state"].items()}
    run.step()
    return [kept[number] for number in sorted(kept)]


@habit()
def counts_parameters(run):
    modules = (run.model, run.encoder, run.vae)
    sizes = [
        [(p.numel(), tuple(p.shape), p.ndim, p.nbytes) for p in m.parameters()] for m in modules
    ]
    return sizes, [module.num_parameters() for module in modules]


@habit()
def logs_the_norms_of_the_weights(run):
    weights = [p for module in (run.model, run.encoder, run.vae) for p in module.parameters()]
    with torch.no_grad(), run.phase("sample"):
        total = torch.stack([weight.norm() for weight in weights]).norm()
        return f"{total:.3f}", [f"{weight.abs().max():.3f}" for weight in weights]


@habit()
def measures_the_drift_from_the_start(run):
    start = [p.detach().clone() for p in run.learners]
    run.step()
    drift = torch.zeros((), device=run.device)
    for now, then in zip(run.learners, start, strict=True):
        drift += (now.detach() - then).square().sum()
    return drift


@habit()
def writes_between_a_forward_and_the_next(run):
    run.loss()
    halved = {key: value / 2 for key, value in snapshot(run.model).items()}
    run.model.load_state_dict(halved)
    run.step()


@habit()
def perturbs_the_weights(run):
    with torch.no_grad():
        for weight in run.model.parameters():
            weight.add_(torch.full(weight.shape, 0.01, device=run.device))
    run.step()


@habit()
def swaps_other_weights_in_by_data(run):
    weights = list(run.model.parameters())
    backup = [weight.data for weight in weights]
    for weight in weights:
        weight.data = weight.data.to(run.device) * 0.9
    with torch.no_grad():
        swapped = run.loss()
    for weight, data in zip(weights, backup, strict=True):
        weight.data = data
    run.step()
    return swapped


@habit()
def initialises_a_token_from_another(run):
    table = run.encoder.get_input_embeddings()
    table.weight.data[3] = table.weight.data[7].clone()
    run.step()
    with run.phase("sample"):
        assert run.encoder.device == run.device
        table.weight[4] *= 2
        assert run.encoder.device == run.device
        first = run.encode()
    with run.phase("cache_text"):
        return first, run.encode()


@habit()
def edits_the_frozen_models_in_many_ways(run):
    with run.phase("sample"):
        for weight in run.encoder.parameters():
            weight.data.mul_(0.5).add_(0.25)
        layer = run.vae.decoder.conv_out
        layer.bias.data.float().contiguous().flatten().add_(1)
        layer.weight += 0.125
        return run.sample()


@habit()
def makes_parameters_of_the_weights(run):
    weights = [*run.model.parameters(), *run.vae.parameters()]
    return [nn.Parameter(weight) for weight in weights], [nn.Parameter(w.data) for w in weights]


@habit()
def fuses_the_projections_to_sample(run):
    with run.phase("sample"):
        run.sample()
        run.vae.fuse_qkv_projections()
        return run.sample()


@habit(only="full")
def trains_with_fused_projections(run):
    run.model.fuse_qkv_projections()
    with torch.no_grad():
        return run.loss()


@habit()
def collects_features_with_a_hook(run):
    features = []
    attention = run.model.transformer_blocks[1].attn
    attention.register_forward_hook(lambda _, __, output: features.append(output[0]))
    for _ in range(2):
        loss = run.loss() + sum(feature.square().mean() for feature in features)
        features.clear()
        loss.backward()
        run.finish()


@habit()
def adds_tokens(run):
    run.encoder.resize_token_embeddings(60, mean_resizing=False)
    run.encoder.get_input_embeddings().weight.data[50:] = 0.5
    with run.phase("sample"):
        return run.encode(55)


# Moving and casting.


@habit()
def moves_the_pipeline_to_sample(run):
    run.step()
    with run.phase("sample"):
        run.pipe.to(run.device, dtype=torch.float32)
        sample = run.sample()
    run.model.to(run.device).train()
    run.step()
    return sample


@habit()
def parks_the_vae_by_hand(run):
    with run.phase("sample"):
        run.vae.to("cpu")
        run.vae.to(run.device)
        return run.sample()


@habit()
def casts_the_vae_and_back(run):
    with run.phase("sample"):
        run.decode()
        run.encode()
        run.vae.to(torch.bfloat16)
        narrow = run.decode()
        run.encode()
        run.vae.float()
        return narrow, run.decode()


@habit()
def casts_the_encoder_to_sample(run):
    with run.phase("cache_text"):
        pass
    run.encoder.to(torch.bfloat16)
    with run.phase("sample"):
        return run.encode()


@habit()
def casts_before_the_last_save(run):
    run.step()
    run.model.to(torch.bfloat16)
    saved = snapshot(run.model)
    cast_training_params(run.model)
    run.model.float()
    return saved


@habit()
def samples_under_inference_mode(run):
    run.step()
    with torch.inference_mode(), run.phase("sample"):
        sample, norm = run.sample(), run.vae.decoder.conv_out.weight.norm()
    run.step()
    return sample, norm


# Gradients.


@habit(refused=IN_BACKWARD)
def logs_and_clips_the_gradients(run):
    run.loss().backward()
    norms = torch.stack([p.grad.norm() for p in run.learners])
    kept = [p.grad.cpu() for p in run.learners]
    nn.utils.clip_grad_value_(run.learners, 0.001)
    run.finish()
    return norms, kept


@habit(refused=IN_BACKWARD)
def scales_the_gradients_by_a_tensor(run):
    loss = run.loss()
    loss.backward()
    for weight in run.learners:
        weight.grad.div_(loss.detach())
        weight.grad = weight.grad + torch.full(weight.shape, 0.01, device=run.device)
    run.finish()


@habit(refused=IN_BACKWARD)
def accumulates(run):
    for batch in range(2):
        (run.loss(batch) / 2).backward()
    run.finish()


@habit(refused=IN_BACKWARD)
def uses_a_grad_scaler(run):
    scaler = torch.amp.GradScaler(run.device.type)
    for _ in range(2):
        scaler.scale(run.loss()).backward()
        scaler.unscale_(run.optimizer)
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()


@habit(refused=IN_BACKWARD)
def discards_a_batch_after_its_backward(run):
    run.loss().backward()
    run.optimizer.zero_grad()
    run.step()


@habit()
def skips_a_loss_that_is_not_finite(run):
    for offset in (0, float("inf"), float("nan"), 0):
        loss = run.loss() + offset
        loss.backward()
        if loss.isfinite():
            run.optimizer.step()
        run.optimizer.zero_grad()


@habit()
def zeroes_in_place_before_the_forward(run):
    for _ in range(2):
        run.model.zero_grad(set_to_none=False)
        run.loss().backward()
        run.optimizer.step()


@habit(refused=IN_BACKWARD)
def validates_between_backward_and_step(run):
    run.loss().backward()
    with torch.no_grad():
        validation = run.loss(1)
    run.finish()
    return validation


@habit(refused=["streamed in backward"])
def penalises_the_weights(run):
    (run.loss() + 0.01 * sum(p.square().sum() for p in run.learners)).backward()
    run.finish()


@habit(refused=STREAMED_LEARNERS)
def asks_autograd_for_the_gradients(run):
    return torch.autograd.grad(run.loss(), run.learners, allow_unused=True)


@habit()
def steps_with_a_closure_and_a_scheduler(run):
    scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 1, 0.5)

    def closure():
        run.optimizer.zero_grad()
        loss = run.loss()
        loss.backward()
        return loss

    for _ in range(2):
        run.optimizer.step(closure)
        scheduler.step()


@habit(refused=IN_BACKWARD)
def changes_its_optimizer_and_forgets_to_attach(run):
    run.step()
    first, run.optimizer = run.optimizer, torch.optim.SGD(run.learners, 0.01, 0.9, foreach=False)
    run.step()
    run.step()
    return first.param_groups[0]["lr"]


# Averages and copies.


def averaging(run, **options):
    ema = EMAModel(run.learners, **options)
    ema.to(run.device)
    for _ in range(3):
        run.step()
        ema.step(run.learners)
    ema.store(run.learners)
    ema.copy_to(run.learners)
    with run.phase("sample"):
        sample = run.sample()
    ema.restore(run.learners)
    return sample, ema.shadow_params


@habit()
def samples_with_an_ema(run):
    return averaging(run)


@habit()
def samples_with_a_foreach_ema(run):
    return averaging(run, foreach=True)


@habit()
def keeps_an_ema_in_a_copy_of_the_model(run):
    average = copy.deepcopy(run.model).requires_grad_(False)
    run.step()
    for kept, now in zip(
        average.state_dict().values(), run.model.state_dict().values(), strict=True
    ):
        kept.lerp_(now, 0.5)
    return run.loss(model=average)


@habit()
def uses_torchs_averaged_model(run):
    average = AveragedModel(run.model, device=run.device)
    for _ in range(2):
        run.step()
        average.update_parameters(run.model)
    return snapshot(average.module)


@habit()
def copies_the_encoder(run):
    twin = copy.deepcopy(run.encoder).to(run.device)
    other = CLIPTextModel(run.encoder.config)
    other.load_state_dict(run.encoder.state_dict())
    return run.encode(model=twin), snapshot(other)


# Adapters.


@habit(only="lora")
def uses_the_base_model_as_its_reference(run):
    loss = run.loss()
    run.model.disable_adapters()
    with torch.no_grad():
        reference = run.loss()
    run.model.enable_adapters()
    (loss - reference).square().backward()
    run.finish()


@habit(only="lora")
def scales_the_lora(run):
    run.loss(joint_attention_kwargs={"scale": 0.5}).backward()
    run.finish()


class Patch(nn.Module):
    """An adapter as in sd-scripts, which replaces its layer's forward."""

    def __init__(self, layer):
        super().__init__()
        self.gain, self.multiplier = nn.Parameter(torch.ones(layer.out_features)), 1.0
        self.original, layer.forward = layer.forward, self.forward

    def forward(self, x):
        output = self.original(x)
        return output + output * self.multiplier * self.gain / 4


@habit(only="lora")
def trains_a_slider_in_both_directions(run):
    patches = [Patch(block.attn.to_k).to(run.device) for block in run.model.transformer_blocks]
    loss = run.loss()
    for patch in patches:
        patch.multiplier = -1.0
    (loss + run.loss()).backward()
    return [patch.gain.grad for patch in patches]


@habit(only="lora")
def fuses_the_lora_to_sample(run):
    run.step()
    with run.phase("sample"):
        run.model.fuse_lora()
        sample = run.sample()
        run.model.unfuse_lora()
    run.step()
    return sample


@habit(only="lora")
def loads_another_lora_to_sample(run):
    run.step()
    with run.phase("sample"):
        run.sample()
        torch.manual_seed(2)
        config = LoraConfig(r=2, target_modules=["to_k"], init_lora_weights=False)
        run.model.add_adapter(config, "turbo")
        sample = run.sample()
        run.model.delete_adapters("turbo")
        run.model.set_adapter("default")
    run.step()
    return sample


@habit(only="lora")
def resumes_the_lora(run):
    run.step()
    save_file(get_peft_model_state_dict(run.model), run.folder / "lora.safetensors")
    run.step()
    set_peft_model_state_dict(run.model, load_file(run.folder / "lora.safetensors"))
    run.step()


# Saving.


@habit(only="full")
def saves_the_pipeline(run):
    run.step()
    run.pipe.save_pretrained(run.folder, max_shard_size="20KB")
    classes = {
        "transformer": FluxTransformer2DModel,
        "vae": AutoencoderKL,
        "text_encoder": CLIPTextModel,
    }
    return [snapshot(cls.from_pretrained(run.folder / name)) for name, cls in classes.items()]


@habit()
def saves_with_torch_and_safetensors(run):
    run.step()
    found = []
    for module in (run.model, run.encoder, run.vae):
        torch.save([module.state_dict(), dict(module.named_parameters())], buffer := io.BytesIO())
        found += torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
        save_model(module, file := run.folder / "model.safetensors")
        found.append(load_file(file))
        load_model(module, file)
    assert {type(t) for each in found for t in each.values()} == {torch.Tensor, nn.Parameter}
    with run.phase("sample"):
        return found, run.sample()


@habit()
def pickles_the_vae(run):
    data = pickle.dumps(run.vae)
    assert b"placement" not in data
    return snapshot(pickle.loads(data))
