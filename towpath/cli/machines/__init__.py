"""Sets machines up: this one under systemd, and others over SSH."""
