"""Small helpers that know nothing of pipelines: URLs, text files, formatting and pictures."""
