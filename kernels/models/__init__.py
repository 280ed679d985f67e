"""From a model or its quantised checkpoint to layers with packed weights."""
