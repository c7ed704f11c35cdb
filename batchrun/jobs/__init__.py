"""The run: plan, workers, signals and progress. The only part that knows all the others."""
