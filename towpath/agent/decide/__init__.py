"""Private. The agent's decisions. Time comes in as an argument, and nothing here does I/O."""
