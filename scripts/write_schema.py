"""Write presets/schema.json from the definitions that also check preset files."""

import json
from pathlib import Path

from placement.plan.schema import json_schema

path = Path(__file__).parent.parent / "presets" / "schema.json"
path.write_text(json.dumps(json_schema(), indent=1) + "\n")
