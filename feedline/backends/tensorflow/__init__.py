"""Batches for TensorFlow: as a tf.data dataset, on devices, or read inside the graph."""
