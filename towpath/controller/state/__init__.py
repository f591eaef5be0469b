"""What a leader knows, and the effects by which decisions change it. It holds no decision."""
