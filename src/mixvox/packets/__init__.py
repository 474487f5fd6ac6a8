"""Packet encoders and decoders for real-time links. `api` is the public interface, with one backend for each codec."""
