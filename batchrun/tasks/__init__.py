"""Task files, which say how the rows of a user's own table become requests."""
