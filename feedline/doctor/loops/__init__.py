"""Finds a script's training loop, or its trainer, and turns it into a step and an input that can be timed apart."""
