"""Programs: recording one, tuning its models together, and running it with the champions."""
