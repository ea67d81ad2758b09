"""The Tensorloft server. Nothing in this package is public: use the command line and the RPCs."""
