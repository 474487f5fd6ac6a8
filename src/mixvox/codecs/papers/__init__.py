"""The four codecs of the two papers: Samuelsson's `gmm` and `ar-gmm`, and Ozerov and Kleijn's `ar-klt` and `mlt`.

Stored files depend on each codec's `decode`, on everything that it calls, and on the constants that it reads. The
routines that only the encoders use are in `analysis.py`, and may change.
"""
