"""What a step changes, and how a failed step or a trial run is rolled back."""
