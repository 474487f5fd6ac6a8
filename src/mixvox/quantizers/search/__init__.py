"""The encoders' searches among the codes that a quantiser offers.

No decoder depends on the results, so these modules may approximate, and may change between releases.
"""
