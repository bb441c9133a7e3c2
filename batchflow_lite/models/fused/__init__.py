"""What fusing a model's steps needs in any framework: feeds, their checks, and the buffer that holds them."""
