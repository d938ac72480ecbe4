"""Torsos, recurrent cores and heads, as Flax linen modules."""
