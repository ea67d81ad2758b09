"""The process that hosts stock TensorBoard: `python -m tensorloft_server.boards.worker`."""
