"""Turns transcripts into token ids."""
