"""Each function sets a job up, and returns a function that runs it for so many epochs."""
