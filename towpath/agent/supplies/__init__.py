"""What a node provides for its processes: their code, secrets, links and data directories."""
