"""Peers as a place to write to: lodging blocks in their free RAM, and draining to them."""
