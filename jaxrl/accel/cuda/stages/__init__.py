"""Each kernel in the form of the stage that it replaces."""
