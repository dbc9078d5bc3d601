"""What a user's advantage and loss functions are given."""
