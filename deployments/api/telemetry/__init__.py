"""What is told of each request once it is over: a line in the log, and a trace."""
