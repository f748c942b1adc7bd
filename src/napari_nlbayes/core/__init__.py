"""What both jobs stand on: jobs, threads, options, lazy arrays, compiling and safe storage."""
