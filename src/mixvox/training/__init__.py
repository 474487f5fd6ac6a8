"""Training: fits the model of each codec to a corpus, and returns it as a model file."""
