"""What every domain and listener is given: settings, endpoints, signing, TLS and metrics."""
