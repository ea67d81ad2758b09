"""The JSON routes that Determined's command line calls."""
