"""From a built dataset to batches of tensors."""
