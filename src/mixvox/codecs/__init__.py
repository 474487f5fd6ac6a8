"""The codecs, which convert a block of samples to payloads and back. `base.py` defines their interface."""
