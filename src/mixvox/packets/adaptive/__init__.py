"""The default codec in packets. A packet is a header and one entropy slice, with the same frame syntax as a file."""
