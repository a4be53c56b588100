"""Tasks with Box observations whose optimal values and policies are known exactly."""
