"""Write presets/schema.json, for editors, from the definitions that also check preset files."""

import json
from pathlib import Path

from placement.plan import schema, values
from placement.units import KIB


def describe(kind):
    """The JSON Schema of one kind of value."""
    match kind:
        case values.Boolean():
            return {"type": "boolean"}
        case values.Integer():
            return {"type": "integer", "minimum": kind.low, "maximum": kind.high}
        case values.Probability():
            return {"type": "number", "minimum": 0, "exclusiveMaximum": 1}
        case values.Text():
            return {"type": "string"}
        case values.Choice():
            return {"enum": [*kind.names, *kind.aliases]}
        case values.PinnedMemory():
            size = matching("^[0-9.]+ ?[kKmMgGtT]?i?[bB]?$")
            return {"anyOf": [{"enum": ["auto", False]}, size, {"type": "integer", "minimum": KIB}]}
        case values.Device():
            device = matching(f"^({'|'.join(values.DEVICE_TYPES)})(:[0-9]+)?$")
            return {"anyOf": [{"enum": list(kind.words)}, device]}
        case values.Resolution():
            side = describe(kind.side)
            pair = {"type": "array", "items": side, "minItems": 2, "maxItems": 2}
            return {"anyOf": [side, pair, matching("^[0-9]+ ?x ?[0-9]+$")]}
        case values.Names():
            names = {"type": "array", "items": {"type": "string"}, "minItems": 1}
            return {"anyOf": [{"enum": list(kind.words)}, names]}
        case values.Section():
            properties = {
                name: {"description": doc, **nullable(inner)}
                for name, (inner, doc) in kind.fields.items()
            }
            return {"type": "object", "properties": properties, "additionalProperties": False}
        case values.Named():
            return {"type": "object", "additionalProperties": nullable(kind.kind)}
        case values.PerComponent():
            return {
                "type": "object",
                "properties": {name: nullable(inner) for name, inner in kind.special.items()},
                "additionalProperties": nullable(kind.kind),
            }
    raise TypeError(f"{kind!r} has no JSON Schema. Add a case for it.")


def matching(pattern):
    return {"type": "string", "pattern": pattern}


def nullable(kind):
    return {"anyOf": [describe(kind), {"type": "null"}]}


def json_schema():
    described = describe(schema.DOCUMENT)
    described["properties"]["$schema"] = {"description": "For editors.", "type": "string"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "placement preset",
        **described,
    }


if __name__ == "__main__":
    path = Path(__file__).parent.parent / "presets" / "schema.json"
    path.write_text(json.dumps(json_schema(), indent=1) + "\n")
