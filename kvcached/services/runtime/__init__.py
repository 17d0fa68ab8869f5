"""The process and its tasks: life cycle, signals, listeners and shared memory."""
