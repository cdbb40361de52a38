"""Converting a checkpoint: the plan, the calibrated pass, and its report."""
