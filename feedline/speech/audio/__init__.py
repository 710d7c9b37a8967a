"""Decodes audio files, and brings them to one channel at one rate."""
