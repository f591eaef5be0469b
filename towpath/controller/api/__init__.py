"""Private. The controller's HTTP API."""
