"""Training of the default codec's model. Only this package imports PyTorch.

trainer                                    the training loop and its checkpoints, with the optimiser in `soap`
dataset, augmentation, background_sounds   the clips, which are collated into the `Batch` of `batch`
network                                    the differentiable codec: `analysis`, `entropy_model` and `synthesis`
loss, learned_losses, rate_feedback        the distortion, and the weight of the rate
export                                     conversion to and from a model file
"""
