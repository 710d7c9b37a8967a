"""`pipeline.processor`: batches for a pretrained model from Hugging Face, with the settings in its own files."""
