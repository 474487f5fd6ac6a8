"""Evaluation of codecs: metrics, baseline codecs, test signals, the comparison page and the papers' experiments."""
