"""One function for each command, and the checks that match a data set with a model."""
