"""Reading YAML, JSON and TOML as plain data with line numbers, and writing files safely."""
