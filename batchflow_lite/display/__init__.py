"""What people look at: progress bars and plots. Everything here takes plain values."""
