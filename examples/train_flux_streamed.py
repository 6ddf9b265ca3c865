"""Train a FLUX LoRA with streamed blocks, under accelerate, with checkpoints to resume from.

Unlike train_lora.py, it writes its plan by hand.

accelerate launch examples/train_flux_streamed.py --steps 10
accelerate launch examples/train_flux_streamed.py --steps 20 --resume
"""

import common
import families
import torch
from accelerate import Accelerator
from diffusers import FluxPipeline
from peft import LoraConfig, get_peft_model_state_dict
from tqdm.auto import trange

from placement import Placer


def add_lora(transformer):
    torch.manual_seed(0)
    transformer.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=common.ATTENTION))


def main(argv=None):
    parser = common.parser(__doc__, "flux-streamed", tiny="flux")
    parser.add_argument("--stream-blocks", type=int, default=5, help="`placement fit` finds this")
    parser.add_argument("--resume", action="store_true")
    accelerator = Accelerator()
    with accelerator.main_process_first():
        args = common.parse(parser, argv)
    args.text_tokens = args.text_tokens or families.Flux.text_tokens

    train = {"text_encoder": {"device": "released"}, "unet": {"stream_blocks": args.stream_blocks}}
    sample = {role: {"device": "on_demand"} for role in ("text_encoder", "unet", "vae")}
    plan = common.load_plan("flux-lora", args, phases={"train": train, "sample": sample})
    placer = Placer.from_pretrained(args.model, plan, prepare={"transformer": add_lora})
    pipe = FluxPipeline.from_pretrained(args.model, **placer.components)
    flux = families.Flux(pipe, args)
    captions, images = zip(*common.examples(args), strict=True)
    with placer.phase("cache_latents"):
        latents = [flux.encode_image(image) for image in images]
    with placer.phase("cache_text"):
        texts = [flux.encode_caption(caption) for caption in captions]

    placer.apply("train")
    optimizer = torch.optim.AdamW(placer.trainable_parameters(), lr=args.learning_rate)
    flux.transformer, optimizer = accelerator.prepare(pipe.transformer, optimizer)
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
        accelerator.backward(flux.loss(latents[index], texts[index], seed))
        optimizer.step()
        optimizer.zero_grad()
        if step == args.steps // 2 and accelerator.is_main_process:
            with placer.phase("sample"):
                common.save_sample(pipe, captions[0], args, step, **flux.sample_options)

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
