"""What other libraries need while ddpx runs, a file for each."""
