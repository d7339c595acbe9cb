"""The command line: compose a config, check it, and run it as a job or a sweep."""
