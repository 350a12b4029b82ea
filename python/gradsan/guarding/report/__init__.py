"""What the user is told: warnings, alarms, incidents and errors, at once or late."""
