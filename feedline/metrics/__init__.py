"""Queue meters and the verdict drawn from them."""
