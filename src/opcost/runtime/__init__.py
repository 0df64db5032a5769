"""Running a user's model: calling it, observing its operators, and restoring its state afterwards."""
