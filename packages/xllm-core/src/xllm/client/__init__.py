"""The two engine clients, for a thread and for a process, and the service behind both."""
