"""Taking a step's graphs unlaunched, and compiling them for absent devices."""
