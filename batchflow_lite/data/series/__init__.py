"""Windows over the rows of a time series."""
