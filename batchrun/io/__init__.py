"""The output folder: schema, crash-safe writing, resume index and reading. No torch."""
