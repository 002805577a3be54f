"""What daemons say to each other directly: signs of life, and copies of state."""
