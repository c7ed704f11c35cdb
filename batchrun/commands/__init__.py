"""What each command does, besides the run itself."""
