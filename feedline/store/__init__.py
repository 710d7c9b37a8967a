"""A dataset on disk: manifest, index and shards. docs/format.md describes the files."""
