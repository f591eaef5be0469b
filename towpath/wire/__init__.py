"""Private. What crosses the wire, and what an agent asks of a proxy."""
