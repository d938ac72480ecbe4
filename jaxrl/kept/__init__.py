"""What one start has traced and compiled, kept so that the next need do neither."""
