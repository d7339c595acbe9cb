"""The compiled step: tracing, replay, optimizer updates and the reasons for a recompile."""
