"""The engines that a job can name."""
