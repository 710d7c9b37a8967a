"""Augmentation of waveforms and of features."""
