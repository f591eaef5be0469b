"""HAProxy's program, its master process, and its workers."""
