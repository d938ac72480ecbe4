"""What a trained run gives: its policies, evaluations, pictures, exports and reports."""
