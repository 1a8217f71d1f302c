"""Networks, losses and interpolation: tensors in, tensors out."""
