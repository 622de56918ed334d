"""What an operator can see. Nothing here writes, or waits for a write."""
