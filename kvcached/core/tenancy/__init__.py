"""Tenants: what each holds, what others may take from it, and holding it to its limit."""
