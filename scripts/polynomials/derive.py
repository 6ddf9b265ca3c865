"""A polynomial from a trace at primes, and the check that decides whether it may be stored.

The primes are exact when every dimension is a product of the sizes, or one of two kinds of sum.
Any other dimension is misread in silence: a padded sequence is, and a tiled VAE comes out 294% too
high. So a polynomial counts for nothing until direct traces agree with it.
"""

import attrs

from placement.models import polynomials
from placement.models.table import DENOISER, VAE
from placement.models.trace_settings import Sizes
from polynomials import envelope
from polynomials.symbols import Reading, Symbols

TOLERANCE = 0.01
READINGS = (Reading(), Reading(stride=16), Reading(stride=16, by_sample=True))
"""Some models pad their sequences, or refuse any that is not a multiple of 128. A stride of 16
gives multiples of 256."""
_SMALLEST_PEAK = 100 << 20
"""A call that takes less is held to the tolerance of one that takes this much."""
# The primes may be past the end of a model's position table, and that table is never counted.
_LIMITS = {
    "SD3Transformer2DModel": {"pos_embed_max_size": 128},
    "WanTransformer3DModel": {"rope_max_seq_len": 1024},
    "CLIPTextModel": {"max_position_embeddings": 1024},
    "CLIPTextModelWithProjection": {"max_position_embeddings": 1024},
}


def with_room_for_primes(spec):
    return spec._replace(config=spec.config | _LIMITS.get(spec.class_name, {}))


def at_primes(tracer, table, settings, like, reading):
    """The timeline of a call whose sizes are primes, and the symbols that read it."""
    constants = {dimension for row in table.rows for dimension in row.shape}
    is_vae = polynomials.runs_by_frame(settings)
    if is_vae:
        constants |= set(range(_most_frames(table.geometry)))
    symbols = Symbols(_variables(table, settings, like), constants, is_vae, reading)
    sizes, cell = Sizes(*(symbols.values[v] for v in "bhwftra")), table.geometry.cell
    sizes = sizes._replace(height=sizes.height * cell, width=sizes.width * cell)
    if is_vae:
        sizes = sizes._replace(frames=min(like.frames, polynomials.STEADY_FRAMES))
    return tracer.timeline(settings, sizes), symbols


def derive(tracer, table, settings, like, reading):
    """The entry for `polynomial_key(settings, like)`."""
    timeline, symbols = at_primes(tracer, table, settings, like, reading)
    entry = {"resident": {"peaks": envelope.peaks(timeline.resident, symbols)}}
    if settings.task == "train":
        entry["resident"]["held"] = envelope.total(timeline.held(timeline.resident), symbols)
        entry["offloaded"] = {
            "peaks": envelope.peaks(timeline.offloaded, symbols),
            "held": envelope.total(timeline.held(timeline.offloaded), symbols),
            "host": envelope.total(timeline.saved, symbols),
        }
    return packed(entry, timeline.reads_values)


def _most_frames(geometry):
    """A VAE's frames are no variable, so no prime may divide them, at any level or once padded."""
    if geometry.kind != VAE:
        return 500  # Four seconds of sound have 400 frames in their spectrogram.
    return (polynomials.STEADY_FRAMES - 1) * geometry.frame_scale + 6


def packed(parts, reads_values):
    """An entry as it is stored, from parts whose polynomials map each term to its bytes."""
    lists = {
        name: [part.get("held", {}), part.get("host", {}), *part["peaks"]]
        for name, part in parts.items()
    }
    terms = sorted({term for each in lists.values() for sizes in each for term in sizes})
    entry = {"terms": " ".join(term or "1" for term in terms)}
    for name, each in lists.items():
        entry[name] = [[short(sizes.get(t, 0)) for t in terms] if sizes else [] for sizes in each]
    return entry | ({"reads_values": True} if reads_values else {})


def short(number):
    return round(number) if abs(number) > 1000 or number == int(number) else round(number, 2)


def has_frames(geometry):
    """Control images count as frames."""
    return geometry.video or geometry.control_tokens is not None


def other_sizes(table, settings, usual):
    """Sizes that have the same polynomial as the usual ones, and no value in common with them."""
    other = usual._replace(batch=1 if usual.batch == 1 else 3)
    if usual.height > 1:
        other = other._replace(height=48, width=88)
    if usual.tokens > 1:
        other = other._replace(tokens=40 if usual.tokens < 256 else 128)
    if usual.audio > 1:
        other = other._replace(audio=18)
    if settings.lora:
        other = other._replace(rank=52)
    if polynomials.runs_by_frame(settings):
        return other._replace(frames=min(usual.frames, polynomials.STEADY_FRAMES))
    return other._replace(frames=3 if has_frames(table.geometry) else 1)


def _variables(table, settings, like):
    variables = "b" if like.batch > 1 else ""
    variables += "r" if settings.lora else ""
    if polynomials.runs_by_frame(settings):
        return f"{variables}hw" if table.geometry.kind == VAE else variables
    if table.geometry.kind != DENOISER:
        return f"{variables}t"
    variables += "a" if table.geometry.audio_per_frame else ""
    return f"{variables}hwft" if has_frames(table.geometry) else f"{variables}hwt"


def error(table, entries, settings, sizes, direct):
    """How far what these polynomials give is from a direct trace, as a share of its peak."""
    found = polynomials.look_up(attrs.evolve(table, polynomials=entries), settings, sizes)
    return float("inf") if found is None else distance(found, direct)


def distance(found, direct):
    return max(
        abs(ours - theirs) / max(traced.peak, _SMALLEST_PEAK)
        for usage, traced in zip(found[:2], direct[:2], strict=True)
        for ours, theirs in zip(usage, traced, strict=True)
    )
