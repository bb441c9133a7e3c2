"""What happens between batches."""
