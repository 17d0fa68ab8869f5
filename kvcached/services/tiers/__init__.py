"""The tiers below RAM, and the manager that assembles them."""
