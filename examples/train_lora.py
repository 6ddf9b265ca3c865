"""Train a LoRA, or the whole denoiser, on any card. No line of this script is about memory.

python examples/train_lora.py --tiny flux        # a tiny random pipeline, on any machine
python examples/train_lora.py --model FOLDER_OR_ID --images FOLDER --steps 1000 --budget 8GB
python examples/train_lora.py --model FOLDER_OR_ID --images FOLDER --full --optimizer adafactor
python examples/train_lora.py --model FOLDER_OR_ID --images FOLDER --steps 2000 --resume
python examples/train_lora.py --model FOLDER_OR_ID --images FOLDER --file ALL_IN_ONE.safetensors
python examples/train_lora.py --model FOLDER_OR_ID --file transformer=FP8.safetensors --file ...
torchrun --nproc-per-node 4 examples/train_lora.py --model FOLDER_OR_ID --images FOLDER

With --file, --model gives the configs, the tokenizers and only the weights that no file replaces.

It knows Stable Diffusion 1.x, 2.x, XL and 3, FLUX.1, Qwen-Image and Wan.
"""

import functools
import logging
import sys
from pathlib import Path

import checkpoints
import common
import families
import tiny_pipelines
import torch
from peft import LoraConfig, get_peft_model_state_dict
from tqdm.auto import trange
from transformers import Adafactor

import placement

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adafactor": functools.partial(Adafactor, relative_step=False, scale_parameter=False),
}


def files(given):
    """The plan's keys for each --file. One with no name gives every component that it holds."""
    keys = {"files": {}}
    for text in given:
        name, equals, file = text.partition("=")
        if equals and name.isidentifier():
            keys["files"][name] = file
        elif "model" in keys or not Path(text).expanduser().is_file():
            sys.exit(f"--file {text}: write NAME=CHECKPOINT. One existing file may have no name.")
        else:
            keys["model"] = text
    return keys


def add_lora(denoiser):
    torch.manual_seed(0)
    denoiser.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=common.ATTENTION))


def own_share(step, args):
    """The numbers of this rank's examples in a step. They count on through the epochs."""
    return range(step * args.batch_size, (step + 1) * args.batch_size)[common.RANK :: common.RANKS]


def main(argv=None):
    parser = common.parser(__doc__, "lora")
    parser.add_argument("--tiny", choices=tiny_pipelines.BY_NAME, default="sd")
    parser.add_argument(
        "--file",
        action="append",
        default=[],
        metavar="[NAME=]CHECKPOINT",
        help="other weights for a component, in .safetensors or .gguf",
    )
    parser.add_argument("--budget", help="the card's memory, such as 8GB (default: all of it)")
    parser.add_argument("--host-budget", help="the RAM to use (default: most of it)")
    parser.add_argument("--full", action="store_true", help="train every weight, and no LoRA")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument(
        "--learn-in", choices=("fp32", "bf16"), default="fp32", help="the dtype of what learns"
    )
    parser.add_argument("--save-every", type=common.positive, default=100, metavar="STEPS")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    parser.add_argument("--parallel", choices=("auto", "replicate", "shard"), default="auto")
    parser.add_argument(
        "--batch-size",
        type=common.positive,
        default=common.RANKS,
        help="the images of one step, which the ranks divide (default: one for each)",
    )
    args = common.parse(parser, argv)
    checkpoint = checkpoints.latest(args.output)
    if args.resume and checkpoint is None:
        sys.exit(f"{args.output}: there is no checkpoint to resume from.")
    if args.batch_size % common.RANKS:
        sys.exit(f"--batch-size {args.batch_size} cannot be divided among {common.RANKS} ranks.")
    if Path(args.model).expanduser().is_file():
        sys.exit(
            f"{args.model}: a checkpoint has no tokenizer or scheduler. Write --file {args.model}, "
            "and give --model the folder or hub id of the model that it comes from."
        )
    kind, pipeline_class, names = families.find(args.model)
    args.text_tokens = args.text_tokens or kind.text_tokens
    denoisers = [name for name in ("unet", "transformer", "transformer_2") if name in names]
    left_out = {"safety_checker": None} if "safety_checker" in names else {}

    plan = common.load_plan(
        kind.preset,
        args,
        flags={"train_lora": not args.full},
        dtypes={"trainable": args.learn_in},
        workload={"optimizer": args.optimizer, "gradient_accumulation": len(own_share(0, args))},
        parallel=args.parallel,
        **files(args.file),
    )
    plan = placement.fit(plan, args.budget, args.host_budget)
    placer = placement.Placer.from_pretrained(
        args.model,
        plan,
        prepare={} if args.full else dict.fromkeys(denoisers, add_lora),
        components=left_out,
        log=args.output / "memory.jsonl",
    )
    pipe = pipeline_class.from_pretrained(args.model, **placer.components, **left_out)
    family = kind(pipe, args)

    captions = [caption for caption, _ in common.examples(args)]
    own = {n % len(captions) for step in range(1, args.steps + 1) for n in own_share(step, args)}
    with placer.phase("cache_latents"):
        images = enumerate(image for _, image in common.examples(args))
        latents = {n: family.encode_image(image) for n, image in images if n in own}
    with placer.phase("cache_text"):
        texts = {n: family.encode_caption(captions[n]) for n in sorted(own)}

    placer.apply("train")
    weights = placer.trainable_parameters()
    optimizer = OPTIMIZERS[args.optimizer](weights, lr=args.learning_rate)
    placer.attach(optimizer)
    models = torch.nn.ModuleDict({name: placer.components[name] for name in denoisers})
    done = checkpoints.load(checkpoint, models, weights, optimizer) if args.resume else 0
    progress = trange(done + 1, args.steps + 1, desc="training", disable=common.RANK > 0)
    for step in progress:
        for number in (share := own_share(step, args)):
            index = number % len(captions)
            loss = family.loss(latents[index], texts[index], number, step)
            (loss / len(share)).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.item()
        progress.set_postfix(loss=f"{loss:.4f}")
        if step % args.save_every == 0 or step == args.steps:
            checkpoints.save(args.output, step, models, weights, optimizer)
        if step in (args.steps // 2, args.steps):
            with placer.phase("sample"):
                common.save_sample(pipe, captions[0], args, step, **family.sample_options)

    for finding in placer.check():
        print(finding)
    for name in denoisers:
        if args.full:
            placer.components[name].save_pretrained(args.output / name)
            continue
        layers = get_peft_model_state_dict(placer.components[name])
        file = f"pytorch_lora_weights{name.removeprefix(denoisers[0])}.safetensors"
        pipe.save_lora_weights(
            args.output, layers, weight_name=file, is_main_process=common.RANK == 0
        )
    what = "denoiser" if args.full else "LoRA"
    print(f"Saved the {what}, samples and a memory log in {args.output}")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("placement").setLevel(logging.INFO)
    try:
        main()
    except (placement.PlacementError, OSError) as error:
        sys.exit(str(error))
