"""Reading the runs that W&B and MLflow have written, and sending them as trials."""
