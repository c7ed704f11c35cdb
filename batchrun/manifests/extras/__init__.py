"""Fields that batchrun has no name for, but that are meant for the model. Each is used, or refuses the run."""
