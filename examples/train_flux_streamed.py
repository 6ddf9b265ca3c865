"""Train a FLUX LoRA with streamed blocks, under accelerate, with checkpoints to resume from.

accelerate launch examples/train_flux_streamed.py --steps 10
accelerate launch examples/train_flux_streamed.py --steps 20 --resume
"""

import common
import tiny_pipelines
import torch
from accelerate import Accelerator
from diffusers import FluxPipeline
from peft import LoraConfig, get_peft_model_state_dict
from tqdm.auto import trange

from placement import Placer


def add_lora(transformer):
    torch.manual_seed(0)
    transformer.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=common.ATTENTION))
    transformer.enable_gradient_checkpointing()


def flow_loss(model, latents, text, seed, device):
    generator = torch.Generator().manual_seed(seed)
    _, channels, height, width = latents.shape
    clean = FluxPipeline._pack_latents(latents, 1, channels, height, width).to(device)
    noise = torch.randn(clean.shape, generator=generator).to(device)
    time = torch.randn(1, generator=generator).sigmoid().to(device)
    embeddings, pooled, text_ids = (tensor.to(device) for tensor in text)
    image_ids = FluxPipeline._prepare_latent_image_ids(
        1, height // 2, width // 2, device, torch.float32
    )
    prediction = model(
        hidden_states=torch.lerp(clean, noise, time),
        encoder_hidden_states=embeddings,
        pooled_projections=pooled,
        timestep=time,
        img_ids=image_ids,
        txt_ids=text_ids,
        guidance=torch.ones(1, device=device),
        return_dict=False,
    )[0]
    return torch.nn.functional.mse_loss(prediction.float(), noise - clean)


def sample(placer, pipe, text, args, step):
    """Denoise, then decode: the transformer and the VAE are never on the card together."""
    side, vae = args.resolution, pipe.vae
    # A pipeline takes its device from its modules, so this one has only the transformer.
    only = {name: None for name in pipe.components if name not in ("transformer", "scheduler")}
    denoiser = FluxPipeline(**pipe.components | only)
    denoiser.vae_scale_factor = pipe.vae_scale_factor
    with placer.phase("denoise"), common.autocast(args):
        packed = denoiser(
            prompt_embeds=text[0].to(args.device),
            pooled_prompt_embeds=text[1].to(args.device),
            height=side,
            width=side,
            num_inference_steps=args.sample_steps,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
        ).images
    with placer.phase("decode"):
        latents = pipe._unpack_latents(packed, side, side, pipe.vae_scale_factor)
        latents = latents / vae.config.scaling_factor + vae.config.shift_factor
        image = vae.decode(latents.to(vae.dtype)).sample
    pipe.image_processor.postprocess(image)[0].save(args.output / f"sample-{step}.png")


def main(argv=None):
    parser = common.parser(__doc__, "flux-streamed")
    parser.add_argument("--stream-blocks", type=int, default=5, help="`placement fit` finds this")
    parser.add_argument("--text-tokens", type=int, default=512)
    parser.add_argument("--resume", action="store_true")
    accelerator = Accelerator()
    with accelerator.main_process_first():
        args = common.parse(parser, argv, tiny_pipelines.flux)

    train = {"text_encoder": {"device": "released"}, "unet": {"stream_blocks": args.stream_blocks}}
    plan = common.load_plan("flux-lora", args, phases={"train": train, "sample": None})
    placer = Placer.from_pretrained(args.model, plan, prepare={"transformer": add_lora})
    pipe = FluxPipeline.from_pretrained(args.model, **placer.components)
    captions, images = zip(*common.examples(args), strict=True)
    with placer.phase("cache_latents"):
        latents = [common.encode_image(pipe.vae, image, args) for image in images]
    with placer.phase("cache_text"):
        options = {"device": args.device, "max_sequence_length": args.text_tokens}
        texts = [[t.cpu() for t in pipe.encode_prompt(text, None, **options)] for text in captions]

    placer.apply("train")
    optimizer = torch.optim.AdamW(placer.trainable_parameters(), lr=args.learning_rate)
    model, optimizer = accelerator.prepare(
        pipe.transformer, optimizer, device_placement=[False, True]
    )
    placer.attach(optimizer)

    # Only the LoRA goes into a checkpoint, not 22 GiB of frozen weights.
    state, lora = args.output / "state", args.output / "state" / "lora.pt"
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights.clear())
    accelerator.register_load_state_pre_hook(lambda models, folder: models.clear())
    done = 0
    if args.resume:
        accelerator.load_state(state)
        done, weights = torch.load(lora, "cpu")
        pipe.transformer.load_state_dict(weights, strict=False)

    quiet = not accelerator.is_main_process
    for step in trange(done + 1, args.steps + 1, desc="training", disable=quiet):
        seed = step * accelerator.num_processes + accelerator.process_index
        index = seed % len(latents)
        with common.autocast(args):
            loss = flow_loss(model, latents[index], texts[index], seed, args.device)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if step == args.steps // 2 and accelerator.is_main_process:
            sample(placer, pipe, texts[0], args, step)

    accelerator.save_state(state)
    if accelerator.is_main_process:
        learnt = {n: p.detach() for n, p in pipe.transformer.named_parameters() if p.requires_grad}
        torch.save((max(done, args.steps), learnt), lora)
        layers = get_peft_model_state_dict(pipe.transformer)
        pipe.save_lora_weights(args.output, transformer_lora_layers=layers)
        print(f"Saved the LoRA and a checkpoint in {args.output}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
