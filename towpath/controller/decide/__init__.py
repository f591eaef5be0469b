"""Private. The controller's decisions: functions of specs, reports and the time, with no I/O."""
