"""The offline stage: source files to shards. It never imports a training framework."""
