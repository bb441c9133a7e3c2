"""The steps and declarations that a plan is made of."""
