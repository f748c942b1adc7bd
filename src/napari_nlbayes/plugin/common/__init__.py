"""What the widgets share: the worker, the job panel and controls."""
