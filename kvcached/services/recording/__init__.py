"""Recording the daemon's own traffic as a trace, for `kvcached simulate`."""
