"""The checkpoint file: how an object becomes the zip that ``torch.load`` reads, and comes back."""
