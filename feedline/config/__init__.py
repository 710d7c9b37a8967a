"""The YAML schema and its loader."""
