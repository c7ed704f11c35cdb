"""From the files of a checkpoint to a decoder."""
