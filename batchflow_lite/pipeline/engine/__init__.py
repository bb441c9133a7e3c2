"""Running a plan: the loop, fusion, prefetch, fitting and scoring."""
