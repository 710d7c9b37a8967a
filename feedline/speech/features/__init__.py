"""Log-mels and MFCCs, and the deltas and stacking that follow them."""
