"""What all packages share: requests, settings, shards, errors and JSON schemas."""
