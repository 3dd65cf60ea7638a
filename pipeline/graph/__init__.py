"""What a stage is, and what makes two stages the same."""
