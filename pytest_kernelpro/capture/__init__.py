"""What a test really ran."""
