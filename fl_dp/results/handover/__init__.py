"""What leaves a run: predictions, the privacy statement and the export."""
