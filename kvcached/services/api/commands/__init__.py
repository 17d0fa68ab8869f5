"""The daemon's side of the commands `lookup`, `peers`, `clear`, `flush` and `bench`."""
