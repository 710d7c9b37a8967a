"""Keeps track of the DataLoaders and tf.data datasets that a script makes, so that other settings can be tried."""
