"""What can be done ahead of serving: the calibration that a precision needs, checks and builds."""
