"""Models that come as one `torch.save` file: LULUV2 on the tuned path, and Quazimoto through its owner's code."""
