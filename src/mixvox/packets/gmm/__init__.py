"""The `gmm` codec in packets of 20 ms. Each packet can have any valid size, and is parsed without the others."""
