"""The transport service: serving this node's blocks to peers, and reading through to theirs."""
