"""Times real vLLM engines with and without the plug-in, for docs/performance.md."""
