"""Augmentation of patches: the steps, their random parameters, and the kernels that work on a whole patch."""
