"""The admin port: metrics, health and the status page. All of it is read-only."""
