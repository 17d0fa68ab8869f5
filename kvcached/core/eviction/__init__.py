"""What to lose: the order of victims, writing ahead, and dropping without cutting a hole."""
