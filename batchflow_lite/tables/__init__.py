"""Reading, writing and transforming columns. The readers and writers need the `tables` extra."""
