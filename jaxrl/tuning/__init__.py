"""`jaxrl tune`: a search on Optuna whose trials train together, as one population."""
