"""Starting and stopping the server, and the commands that work on a stopped one."""
