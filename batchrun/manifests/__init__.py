"""Files to typed, validated requests. No torch."""
