"""Checkpoints of `transformers` and `peft`, read as their own library reads them."""
