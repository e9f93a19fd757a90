"""From a model's files to something that the runner can run."""
