"""A polynomial from a trace at primes, and the check that decides whether it may be stored.

The primes are exact when every dimension is a product of the sizes, or one of two kinds of sum.
Any other dimension is misread in silence: a reference image makes the peak 65% too low, and a tiled
VAE 294% too high. So a polynomial counts for nothing until direct traces agree with it.
"""

import attrs

from placement.estimate.tables import polynomials
from placement.estimate.tables.trace_settings import Sizes
from placement.estimate.tracing.trace import record
from polynomials import envelope
from polynomials.symbols import Symbols

TOLERANCE = 0.01
# The primes may be past the end of a model's position table, and that table is never counted.
_LIMITS = {
    "SD3Transformer2DModel": {"pos_embed_max_size": 128},
    "WanTransformer3DModel": {"rope_max_seq_len": 1024},
    "CLIPTextModel": {"max_position_embeddings": 1024},
    "CLIPTextModelWithProjection": {"max_position_embeddings": 1024},
}


def derive(table, settings, like):
    """The entry for `polynomial_key(settings, like)`."""
    constants = {dimension for row in table.rows for dimension in row.shape}
    is_vae = polynomials.runs_by_frame(settings)
    symbols = Symbols(_variables(table, settings, like), constants, pads=is_vae)
    prime, cell = symbols.values, table.geometry.cell
    frames = prime["f"]
    if is_vae:
        frames = min(like.frames, polynomials.STEADY_FRAMES)
    sizes = Sizes(prime["b"], prime["h"] * cell, prime["w"] * cell, frames, prime["t"], prime["r"])
    config = table.spec.config | _LIMITS.get(table.spec.class_name, {})
    timeline = record(table.spec._replace(config=config), table.rows, settings, sizes)

    entry = {"resident": {"peaks": envelope.peaks(timeline.resident, symbols)}}
    if settings.task == "train":
        entry["resident"]["held"] = envelope.total(timeline.held(timeline.resident), symbols)
        entry["offloaded"] = {
            "peaks": envelope.peaks(timeline.offloaded, symbols),
            "held": envelope.total(timeline.held(timeline.offloaded), symbols),
            "host": envelope.total(timeline.saved, symbols),
        }
    return entry


def _variables(table, settings, like):
    variables = "b" if like.batch > 1 else ""
    variables += "r" if settings.lora else ""
    if polynomials.runs_by_frame(settings):
        return f"{variables}hw"
    if table.spec.library == "transformers":
        return f"{variables}t"
    return f"{variables}hwft" if table.geometry.video else f"{variables}hwt"


def error(table, entries, settings, sizes, direct):
    """How far what these polynomials give is from a direct trace, as a share of its peak."""
    found = polynomials.look_up(attrs.evolve(table, polynomials=entries), settings, sizes)
    if found is None:
        return float("inf")
    errors = [
        abs(ours - theirs) / traced.peak
        for usage, traced in zip(found[:2], direct[:2], strict=True)
        for ours, theirs in zip(usage, traced, strict=True)
    ]
    return max(errors)
