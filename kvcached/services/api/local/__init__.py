"""The block socket: how engines on this machine put, pin and report."""
